"""The scheduler, on a device whose KV cache holds the tokens' own histories."""

import subprocess
import sys
import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxloop.devices.hardware import CPU, GPU
from jaxloop.engine.chunks import Prefill
from jaxloop.engine.drafts import accepted
from jaxloop.engine.limits import EngineLimits, Pool
from jaxloop.engine.prefix_tree import depth_first
from jaxloop.engine.requests import ReplyRequest, Text
from jaxloop.engine.scheduler import Scheduler

STOP = 0


def following(history, stop_rate):
    """The model: a hash of all the tokens so far, so that any wrong key changes the reply."""
    digest = zlib.crc32(repr(history).encode())
    return STOP if digest % 1000 < stop_rate else 1 + digest % 9


def repeating(history, stop_rate):
    """A model that can be guessed four times in five. Its history ends with the kind of RoPE."""
    token = following(history, stop_rate)
    return token if token < 3 else 1 + history[-2] % 9


class Simulated:
    """A key is a position id, a token and its RoPE, which readers check."""

    def __init__(self, limits, stop_rate=0, long_after=None, model=following):
        self.model, self.accepted = model, 0
        self.limits, self.stop_rate, self.long_after = limits, stop_rate, long_after or 10**9
        self.scheduler = Scheduler(limits, long_after)
        self.pools = [[{} for _ in limits.pools] for _ in range(limits.replicas)]
        self.states = [{-1: []} for _ in range(limits.replicas)]  # a state is its tokens' ids
        self.prefilled, self.chunks, self.batches, self.reads = 0, 0, [], []

    def step(self):
        self.scheduler._share_rows()  # a row that gives way holds no pages
        held = [
            [set(pool.holders) for pool in replica.pools] for replica in self.scheduler.replicas
        ]
        work = self.scheduler.plan()
        assert all(n <= p.pages for n, p in zip(work.capacities, self.limits.pools, strict=True))
        return self.prefill(work, held) if isinstance(work, Prefill) else self.decode(work)

    def prefill(self, work, held):
        chunk, page = work.chunk, self.limits.page
        assert len({piece.sequence.schedule for piece in work.pieces}) == 1
        self.prefilled, self.chunks = self.prefilled + np.count_nonzero(chunk.ends), self.chunks + 1
        keys = np.stack([chunk.position_ids, chunk.ids, chunk.is_long], axis=-1).tolist()
        for replica, pools in enumerate(self.pools):
            for at, pool in enumerate(pools):
                written = [p for p in work.written_pages[at, replica] if p >= 0]
                assert len(set(written)) == len(written)
                assert not held[replica][at] & set(written)
                assert max(written, default=0) < work.capacities[at]
                pairs = zip(work.written_pages[at, replica], work.sources[replica], strict=True)
                pool |= {p: [keys[replica][i] for i in own] for p, own in pairs if p >= 0}

        def history(replica, query):
            own = [keys[replica][k] for k in range(query + 1) if query < chunk.ends[replica, k]]
            seen = [list(own) for _ in self.limits.pools]
            for number, (position, start, end) in enumerate(work.context[replica]):
                for at, pool in enumerate(self.pools[replica] if start <= query < end else ()):
                    if (found := work.read_pages[at, replica, number]) >= 0:
                        assert [key[0] for key in pool[found]] == [
                            *range(position, position + page)
                        ]
                        seen[at] += pool[found]
            return self.checked(list(map(sorted, seen)))

        for replica, segments in enumerate(work.segments):
            registers, pool = {}, self.states[replica]
            for segment in segments:
                state = pool[segment.read] if segment.source < 0 else registers[segment.source]
                own = slice(segment.first, segment.first + segment.length)
                state = registers[segment.target] = state + chunk.ids[replica, own].tolist()
                assert not segment.length or state == history(replica, own.stop - 1)[:-1]
                assert segment.write < self.limits.states.pages
                if segment.write >= 0:
                    pool[segment.write] = state

        outputs = []
        for piece in work.pieces:
            sequence, replica = piece.sequence, piece.replica
            if isinstance(sequence.request, Text):
                first = max(0, sequence.first_read - piece.start)
                self.reads += [(sequence.id, history(replica, i)) for i in piece.indices[first:]]
            elif piece.is_last:
                token = self.model(history(replica, piece.indices[-1]), self.stop_rate)
                outputs.append(self.scheduler.extend(replica, sequence, [token], [0]))
        return outputs

    def decode(self, work):
        found = []
        assert len({row.schedule for rows in work.rows for row in rows}) == 1
        assert max(map(len, work.rows)) <= self.limits.rows
        assert all(sum(len(work.fed(row)) for row in rows) <= work.size for rows in work.rows)
        assert work.size <= (self.limits.most_rows if work.drafts else self.limits.rows)
        self.batches.append(work.size)
        for replica, rows in enumerate(work.rows):
            for row in rows:
                fed, chosen = work.fed(row), []
                assert len(fed) <= row.tokens_left
                for step in range(len(fed) if work.drafts else min(work.steps, row.tokens_left)):
                    token = fed[step] if step < len(fed) else chosen[-1]
                    chosen.append(self.after(work, replica, row, row.position + step, token))
                if work.drafts:
                    chosen = chosen[: accepted(row, fed[1:], chosen)]
                    self.accepted += len(chosen) - 1
                found.append((replica, row, chosen, [0] * len(chosen)))
        return [self.scheduler.extend(*update) for update in found]

    def after(self, work, replica, row, position, token):
        """Write a token's key to the row's own page, and choose the next."""
        page, pools, seen = self.limits.page, self.scheduler.replicas[replica].pools, []
        for at, table in enumerate(row.tables):
            if not pools[at].prompt_only:
                stored, last = self.pools[replica][at], table[position // page]
                assert (pools[at].holders[last], last < work.capacities[at]) == (1, True)
                key = [position, token, position >= self.long_after]
                stored[last] = [*stored.get(last, [])[: position % page], key]
                held = [p for p in table[: position // page + 1] if p >= 0]
                seen.append([key for p in held for key in stored[p]])
        for entry in row.state:
            self.states[replica][entry] = [*self.states[replica][entry], token]
            assert self.states[replica][entry] == self.checked(seen)[:-1]
        return self.model(self.checked(seen), self.stop_rate)

    def checked(self, seen):
        """The tokens that the first pool gives. Each other must give as many as it keeps."""
        position_ids, tokens, are_long = zip(*seen[0], strict=True)
        assert position_ids == tuple(range(len(tokens)))
        assert len(set(are_long)) == 1
        for own, pool in zip(seen, self.limits.pools, strict=False):
            assert own[-(pool.window or 0) :] == seen[0][-(pool.window or 0) :]
        return [*tokens, int(are_long[0])]

    def assert_nothing_is_held(self):
        replicas = self.scheduler.replicas
        for pool in (pool for own in replicas for pool in (*own.pools, own.states) if pool):
            assert not pool.holders
            assert sorted([*pool._free, *pool._idle]) == list(range(pool._used))


@st.composite
def trees(draw):
    """Each sequence is a part of an earlier one, or all of it, and then some new tokens."""
    random, sequences = np.random.default_rng(draw(st.integers(0, 999))), []
    for _ in range(draw(st.integers(1, 14))):
        parent = sequences[random.integers(len(sequences))] if sequences else []
        kept = parent[: random.choice([len(parent), random.integers(len(parent) + 1)])]
        more = random.choice([0, 1, 5, 40, 64, 90]) or int(not kept)
        sequences.append(kept + random.integers(1, 4, more).tolist())
    return [np.int32(sequence) for sequence in sequences]


def limits_of(longest, *, spare=100, page=8, chunk=32, window=None, on_prompt=False, **sizes):
    one = -(-longest // page)
    pools = [Pool((0,), one + spare)]
    if window:
        pools.append(Pool((1,), -(-(window + max(chunk, 32)) // page) + 2 + spare // 2, window))
    if on_prompt:
        pools.append(Pool((2,), one + spare // 2, prompt_only=True))
    return EngineLimits(sizes.pop("replicas", 1), page, chunk, longest, tuple(pools), **sizes)


SIZES = st.fixed_dictionaries(
    {
        "replicas": st.integers(1, 3),
        "page": st.sampled_from([4, 16]),
        "chunk": st.sampled_from([16, 32, 128]),
        "spare": st.sampled_from([0, 3, 20, 400]),
        "window": st.sampled_from([None, None, 1, 5, 64]),
        "on_prompt": st.booleans(),
        "state_slots": st.sampled_from([0, 1]),
        "hardware": st.sampled_from([GPU, CPU]),
        "steps": st.sampled_from([1, 4, 32]),
        "rows": st.sampled_from([1, 2, 6, 12]),
    }
)


@given(
    prompts=trees(),
    sizes=SIZES,
    stop_rate=st.sampled_from([0, 10, 100]),
    long_after=st.sampled_from([None, None, 64, 99]),
    random=st.randoms(use_true_random=True),
    model=st.sampled_from([following, repeating]),
    draft=st.sampled_from([0, 1, 3, 15]),
    is_served=st.booleans(),
)
def test_requests_that_come_and_go_each_end_once_with_their_own_reply_and_leak_no_page(
    prompts, sizes, stop_rate, long_after, random, model, draft, is_served
):
    requests = [
        ReplyRequest(prompt, random.choice([1, 2, 9, 40, 170]), {STOP}) for prompt in prompts
    ]
    if is_served:
        requests = [
            request._replace(schedule=random.randrange(2), client=random.randrange(3))
            for request in requests
        ]
    longest = max(len(request.prompt) + request.token_limit - 1 for request in requests)
    if not sizes["state_slots"]:
        sizes = sizes | {"draft": min(draft, sizes["page"] - 1), "free_rows": 16}
    limits = limits_of(longest, layer_in_tokens=9999, **sizes)
    device = Simulated(limits, stop_rate, long_after, model)
    scheduler, added, aborted, ended, streamed = device.scheduler, 0, set(), {}, {}
    is_paused = False
    while added < len(requests) or scheduler.has_work or is_paused:
        if is_served and random.random() < 0.1:
            (scheduler.resume if is_paused else scheduler.pause)(0)
            is_paused = not is_paused
        while added < len(requests) and random.random() < 0.6:
            assert scheduler.add(requests[added]) == added
            added += 1
        if added and random.random() < 0.03:
            scheduler.abort(id := random.randrange(added))
            aborted |= {id} - set(ended)
        for id, tokens, result, *_ in device.step() if scheduler.has_work else ():
            assert id not in {*aborted, *ended}
            streamed[id] = streamed.get(id, []) + tokens
            ended |= {id: result.ids} if result else {}
    assert sorted([*ended, *aborted]) == list(range(len(requests)))
    device.assert_nothing_is_held()
    for id, ids in ended.items():
        history, reply = prompts[id].tolist(), []
        while len(reply) < requests[id].token_limit and STOP not in reply:
            is_long = int(len(history + reply) > device.long_after)
            reply.append(model([*history, *reply, is_long], stop_rate))
        assert ids == streamed[id] == [token for token in reply if token != STOP]


@given(sequences=trees(), cuts=st.randoms(), sizes=SIZES)
def test_each_target_is_read_once_after_its_own_tokens(sequences, cuts, sizes):
    sequences = [sequences[at] for at in depth_first(sequences, 1)]
    starts = [cuts.randint(1, len(sequence)) for sequence in sequences]
    device = Simulated(limits_of(max(map(len, sequences)), **sizes))
    for sequence, start in zip(sequences, starts, strict=True):
        device.scheduler.add(Text.of(*np.split(sequence, [start]), as_reply=False))
    while device.scheduler.has_work:
        device.step()
    device.assert_nothing_is_held()
    assert sorted(device.reads) == sorted(
        (id, [*sequence[:stop].tolist(), 0])
        for id, sequence in enumerate(sequences)
        for stop in range(starts[id], len(sequence))
    )


def run(device, requests):
    for request in requests:
        device.scheduler.add(request)
    while device.scheduler.has_work:
        device.step()
    return device


def test_drafts_are_accepted_where_a_reply_repeats_and_given_up_where_it_does_not():
    limits = limits_of(400, draft=7, free_rows=8, layer_in_tokens=9999, rows=1, steps=1)
    requests = [ReplyRequest(np.int32([1]), 400)]
    assert run(Simulated(limits, model=repeating), requests).accepted > 150
    unique = run(Simulated(limits, model=lambda ids, _: 1 + hash(tuple(ids)) % 99), requests)
    assert set(unique.batches[100:]) == {1}


def test_a_server_never_guesses_from_another_request():
    def accepted_tokens(isolates):
        limits = limits_of(50, draft=7, free_rows=8, layer_in_tokens=9999, rows=1, steps=1)
        device = Simulated(replace(limits, isolates_requests=isolates), model=lambda h, _: len(h))
        return run(device, [ReplyRequest(np.int32([1]), 40)] * 2).accepted

    assert (accepted_tokens(True), accepted_tokens(False) > 20) == (0, True)


def test_a_prefix_is_read_once_and_outlasts_its_requests():
    device, shots = Simulated(limits_of(100, rows=1)), [5] * 64
    for question in range(1, 4):
        run(device, [ReplyRequest(np.int32([*shots, question, question]), 5)])
    assert device.prefilled == 64 + 3 * 2


def test_a_recurrent_state_is_kept_where_requests_that_come_one_by_one_branch():
    device, shots = Simulated(limits_of(100, rows=1, chunk=128, state_slots=1)), [5] * 64
    for question in range(1, 5):
        run(device, [ReplyRequest(np.int32(shots + [question] * 20), 5)])
    assert device.prefilled == 2 * 64 + 4 * 20  # the second request shows where they branch


def test_the_batch_shrinks_as_requests_end():
    requests = [ReplyRequest(np.int32([n]), 1500 if n < 2 else 3) for n in range(16)]
    for hardware in (GPU, CPU):
        limits = limits_of(1500, spare=999, chunk=128, rows=16, steps=4, hardware=hardware)
        batches = run(Simulated(limits), requests).batches
        assert (batches[0], batches[-1]) == (16, 2)


def test_prompts_keep_their_order_unless_they_share_many_tokens():
    shots, other = [5] * 40, [6] * 40
    prompts = [[*shots, 3], [*other, 2], [9], [*shots, 1], [*other, 1]]
    assert depth_first(list(map(np.int32, prompts)), 32) == [0, 3, 1, 4, 2]


def test_the_scheduler_imports_no_jax():
    code = "import sys, jaxloop.engine.scheduler; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("schedule", [0, 1])
@pytest.mark.parametrize("token_limit", [1, 50])
def test_a_short_request_is_served_beside_a_client_with_many_long_ones(schedule, token_limit):
    random, device = np.random.default_rng(0), Simulated(limits_of(200, rows=6, steps=4))
    for length in random.integers(20, 60, 99):
        device.scheduler.add(
            ReplyRequest(random.integers(1, 9, length, np.int32), token_limit, client=0)
        )
    for _ in range(20):
        device.step()
    id = device.scheduler.add(ReplyRequest(np.int32([1, 2]), 9, schedule=schedule, client=1))
    own = [[output for output in device.step() if output.id == id] for _ in range(16)]
    assert any(own[:3])
    assert sum(len(output.tokens) for outputs in own for output in outputs) == 9
