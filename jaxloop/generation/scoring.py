"""`score`: the log-probability of given continuations."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop.buckets import bucket_tokens, rows_a_device
from jaxloop.errors import InputError
from jaxloop.footprint import Footprint, Workload
from jaxloop.generation.batching import as_token_lists, in_batches, pad_left
from jaxloop.hosts import require_same_call, to_host
from jaxloop.model.decoder import Model, forward, head, steps_for
from jaxloop.model.recurrence import Steps
from jaxloop.placement import Placement
from jaxloop.schedule import Schedule
from jaxloop.sharding import data_size, on_mesh


def score(
    model: Model,
    prompts: Sequence[Sequence[int]],
    continuations: Sequence[Sequence[int]],
    *,
    schedule: str | Schedule | None = None,
    batch_size: int | None = None,
) -> list[float]:
    """For each prompt, the natural log of its continuation's probability, summed over the tokens.

    Prompts and continuations are lists of token ids of any lengths. An empty continuation scores 0.
    """
    steps = steps_for(model, schedule)
    starts = as_token_lists(prompts, "prompts", model.config)
    ends = as_token_lists(continuations, "continuations", model.config, may_be_empty=True)
    if len(starts) != len(ends):
        raise InputError(f"There are {len(starts)} prompts but {len(ends)} continuations.")
    require_same_call(model.mesh, texts=[starts, ends], schedule=steps, batch=repr(batch_size))
    if not starts:
        return []
    for start, end in zip(starts, ends, strict=True):
        model.config.check_context(len(start), len(end))
    rows = [np.concatenate(pair) for pair in zip(starts, ends, strict=True)]
    lengths = [len(row) for row in rows]
    workload = Workload(steps.size, max(lengths), scored=max(1, *map(len, ends)))
    size = Footprint(Placement.of(model)).batch_size(workload, len(rows), batch_size)
    data = data_size(model.mesh)

    def total(batch: list[int]) -> list[float]:
        padded = data * rows_a_device(len(batch), size, data)
        ids, mask = pad_left([rows[index] for index in batch], padded)
        sizes = [len(ends[index]) for index in batch]
        last = min(bucket_tokens(max(sizes)), ids.shape[1] - 1)
        each = to_host(_last_log_probabilities(model, ids, mask, steps, last=last)).astype(float)
        return [float(each[row, last - count :].sum()) for row, count in enumerate(sizes)]

    with on_mesh(model.mesh):
        return in_batches(total, lengths, size)


@partial(jax.jit, static_argnames="last")
def _last_log_probabilities(
    model: Model, ids: jax.Array, mask: jax.Array, steps: Steps, *, last: int
) -> jax.Array:
    """Of each row's `last` tokens. Only their positions go through the head."""
    first = ids.shape[1] - last
    logits = head(model, forward(model, ids, mask, steps)[:, first - 1 : -1])
    return jnp.take_along_axis(jax.nn.log_softmax(logits), ids[:, first:, None], axis=-1)[..., 0]
