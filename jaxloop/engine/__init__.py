"""The engine: it serves requests to generate or to score text, from one paged KV cache.

`Engine` has add, step and abort. `Scheduler` plans its work with no JAX, and `Device` runs it.

A *slot* has the keys and values of one execution of a layer, and a *page* has those of a few
tokens. Slots that keep the same tokens, such as those with one window, share a *pool* of pages.
A *replica* is one index of the mesh's data axis, with its own requests and pools. A *row* is a
request's place in the decoding batch. A `Text` is a request that wants only a score.

One step
--------
1. `Scheduler.plan` chooses a `Prefill` or a `Decode`, and takes the pages that it will fill.
2. `Device` pads that work to one of a few shapes, and runs the compiled programs.

   - A prefill reads one *chunk*: several requests' tokens, packed as a prefix tree with no padding
     between them. It skips the pages that are cached, and a prompt that does not fit goes on in
     the next chunk. `ChunkScorer` scores each `Text`, and a finished prompt gets its first token.
   - A decode gives each row up to 4 tokens on a CPU and 32 on an accelerator, or at most 8 if a
     request has an `until`.
   - Or, where `Drafter` expects a gain, it is one step in which guessed tokens are further rows.
3. `Scheduler.extend` adds the new tokens to the replies. One that ends frees its row and pages.
4. The step returns an `Output` for each request that gained tokens or ended.

Stages
------
`Device` walks the schedule on the host, a *stage* at a time: one step or, when decoding on an
accelerator, four. A stage's weights and slots are the arguments of a program that all like stages
share, and the host dispatches it without waiting. Tokens stay on the devices. The host looks at
each to see whether all rows have stopped: on a CPU at once, and on an accelerator a token late.

Admission
---------
Requests are admitted in order. Each needs pages for its prompt and, if it will decode, a free row.
There must also be pages for 128 more tokens of it and of every row. A chunk costs the same however
empty it is. So while rows are decoding, a prefill waits until the requests that can be admitted
fill a chunk, or are a quarter as many as the rows, or are all that wait.

A pool that runs out of pages doubles, up to its limit. At the limit the newest rows are preempted,
and later prefilled again with their replies so far. As requests end the batch shrinks, if the
saving can repay compiling a new program.

What causes a compilation
-------------------------
No program depends on the schedule's path or its length, the token limits, the stop ids, the
sampling settings or the prompts' lengths. A new one is needed when one of these changes:

- The chunk size: 32, 128 or 512 tokens on a CPU, and 128, 512 or 2,048 on an accelerator. The size
  of the job and the free memory choose one. A chat or a server also uses the smaller ones.
- The room for the cached tokens that a chunk attends to. On a CPU it is twice the chunk size, and
  grows by factors of four. On an accelerator it is a power of two.
- The rows: 1, 2, 4, 6, 8, 12, 16 and so on, up to the batch size. An accelerator also has 3.
- A pool's pages, for decoding. A CPU has powers of two, with at least 256 tokens a row. An
  accelerator has 8, 12, 16, 24 and so on. The last size is whatever the memory holds.
- The kind of layer, the kinds of option in the schedule, its update rule, and whether any row
  samples, has `top_k` or `top_p`, or wants scores.

If no reply may have over 32 tokens, an accelerator keeps to all its rows and to powers of two.

The thresholds are in `limits.py`, `scheduler.py` and `jaxloop/devices/hardware.py`.
"""
