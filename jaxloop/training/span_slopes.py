"""`slopes`: what a very weak repeat of each span would gain, from one backward pass.

At a scale of 0, the repeat of `i:j` leaves the state after layer j - 1 as it is. So its slope is
the gradient at that state, times the sum of the branches of layers i to j - 1 applied to it.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop.devices.hosts import require_same_call, to_host
from jaxloop.devices.sharding import constrain, on_mesh
from jaxloop.errors import InputError, require_integer
from jaxloop.generation.scoring import Ids, as_texts, checked_pairs, encoded_pairs
from jaxloop.model.decoder import Model
from jaxloop.model.forward import embed
from jaxloop.model.recurrence import Carry, branch_sum, hidden_state, run_steps
from jaxloop.model.step_table import StepTable
from jaxloop.schedule import Schedule
from jaxloop.training.batches import Choices, TrainingBatch, training_batches
from jaxloop.training.gradients import context_of, summed_loss


def slopes(
    model: Model,
    prompts: str | Sequence[str] | Ids,
    continuations: str | Sequence[str] | Ids,
    *,
    batch_size: int | None = None,
    tokenizer: Any = None,
    chat: bool = False,
) -> np.ndarray:
    """How fast the mean score rises as each span is repeated, ever so weakly.

    It takes one backward pass and L(L + 1)/2 layer evaluations, for a model of L layers. A slope
    says little about a repeat at full strength.

    Args:
        model: From `jaxloop.load`, or a `jaxloop.Model`.
        prompts: This, `continuations`, `tokenizer` and `chat` are as in `score`.
        batch_size: The most pairs in one pass. By default, as memory allows.

    Returns:
        Float32 [layers, layers + 1]. Entry [i, j], for i < j, is the derivative at s = 0 of the
        mean `score` under `block:i:jx2@scale=s`. The other entries are NaN.

    Example:
        >>> found = jaxloop.slopes(model, ["2 + 2 =", "3 + 4 ="], [" 4", " 7"])
        >>> first, end = divmod(int(np.nanargmax(found)), found.shape[1])
        >>> first < end
        True
    """
    model.config.stack.require_free_spans("slopes")
    ids = encoded_pairs(model, prompts, continuations, tokenizer, chat=chat)
    prompt_ids, continuation_ids = checked_pairs(model, *ids)
    batch_size = None if batch_size is None else require_integer("batch_size", batch_size)
    require_same_call(model.mesh, texts=[prompt_ids, continuation_ids], batch=repr(batch_size))
    if not prompt_ids:
        raise InputError("There are no prompts, so there is no mean score to take slopes of.")
    items = [[text] for text in as_texts(model, prompt_ids, continuation_ids, as_reply=False)]
    depth = model.config.num_layers
    spans = [(start, stop) for stop in range(depth + 1) for start in range(stop)]
    return repeat_slopes(model, Schedule.parse(None, model.config), spans, items, batch_size)


def repeat_slopes(
    model: Model,
    schedule: Schedule,
    spans: Collection[tuple[int, int]],
    items: Sequence[Choices],
    batch_size: int | None,
) -> np.ndarray:
    """The `slopes` of adding a repeat of each span to `schedule`.

    The schedule must run the layers of those spans plainly.
    """
    depth = schedule.num_layers
    table = StepTable.of(schedule)
    # For each layer, the lowest start of a span that ends with it; past the layer if none does.
    lowest = np.arange(1, depth + 1, dtype=np.int32)
    for start, stop in spans:
        lowest[stop - 1] = min(lowest[stop - 1], start)
    steps = np.zeros(depth, np.int32)  # the last step that runs each layer
    for step, layer in enumerate(schedule.path):
        steps[layer] = step
    (batches,) = training_batches(model, schedule, [items], batch_size)
    with on_mesh(model.mesh):
        parts = [to_host(by_layer(model, batch, table, steps, lowest)) for batch in batches]
    # A span's slope is the sum over its layers, from its start on.
    from_each_start = np.cumsum(np.sum(parts, axis=0)[:, ::-1], axis=1)[:, ::-1] / len(items)
    by_span = np.full((depth, depth + 1), np.nan, np.float32)
    for start, stop in spans:
        by_span[start, stop] = from_each_start[stop - 1, start]
    return by_span


@jax.jit
def by_layer(
    model: Model, batch: TrainingBatch, table: StepTable, steps: jax.Array, lowest: jax.Array
) -> jax.Array:
    """The slopes [layers, layers] of the summed score, for running one layer after another.

    Entry [k, l] is for running layer l after layer k, which is at step `steps[k]`. Only l from
    `lowest[k]` to k are computed, one at a time. The rest are 0.
    """
    context = context_of(model, batch)
    depth = model.config.num_layers
    first = Carry.start(model, embed(model, batch.chunk.ids), table)

    def score(offsets: jax.Array) -> tuple[jax.Array, Any]:
        last, states = run_steps(
            context, table, first, collect=hidden_state, remat=True, offsets=offsets
        )
        return -summed_loss(model, batch, last.final), states

    zeros = jnp.zeros((table.size, *first.hidden.shape))
    zeros = constrain(zeros, model.mesh, (None, "batch", None, None))
    gradients, states = jax.grad(score, has_aux=True)(zeros)

    def after(k: jax.Array) -> Any:
        x, gradient = states[steps[k]], gradients[steps[k]]

        def add(layer: jax.Array, row: jax.Array) -> jax.Array:
            return row.at[layer].set(jnp.sum(gradient * branch_sum(context, layer, x)))

        return jax.lax.fori_loop(lowest[k], k + 1, add, jnp.zeros(depth))

    rows: jax.Array = jax.lax.map(after, jnp.arange(depth))
    return rows
