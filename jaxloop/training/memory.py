"""The memory plan of a pass with a gradient, for one device."""

from functools import partial

import numpy as np

from jaxloop.devices import backend
from jaxloop.devices.memory import memory_remedy
from jaxloop.devices.sharding import model_size
from jaxloop.engine.byte_counts import ByteCounts
from jaxloop.engine.footprint import SHARE, largest_fitting
from jaxloop.errors import InputError
from jaxloop.placement import Placement
from jaxloop.schedule import Schedule
from jaxloop.schedule.learned import LAYERS

LOSS_ROWS = 256  # the tokens whose logits a pass with a gradient holds at once
_TRAINED_COPIES = 6  # of a trained weight: itself, its best, two gradients and two moments
_TRAINED_CHUNKS = 4  # the most chunks' worth of tokens in a pass with a gradient


def training_bytes(
    placement: Placement, schedule: Schedule, tokens: int, *, keeps_products: bool = False
) -> int:
    """The bytes of one pass with a gradient, over so many tokens.

    Any weights that are trained come with their gradient, Adam's state and their best so far.
    """
    counts, config = ByteCounts(placement), placement.config
    reused = schedule.num_layers if any(step.reuses_kv for step in schedule.steps) else 0
    widened = np.dtype(backend.cache_dtype(placement.dtype, differentiable=True)).itemsize
    cache = counts.cache(reused, tokens) * widened // placement.dtype.itemsize
    inputs = len(schedule.steps) * tokens * config.hidden_size * 4
    experts = sum(
        placement.held_bytes(parameter)
        for parameter in placement.parameters
        if ".experts." in parameter.name
    )
    shards = {LAYERS: model_size(placement.mesh)}
    learned = sum(
        _TRAINED_COPIES * 4 * weights.parameters // shards.get(weights.kind, 1)
        for weights in schedule.weights
    )
    # One step's states: a segment starts at every few tokens of a tree, and keeps two.
    states = 2 * counts.state * -(-tokens // 8)
    forward = counts.prefill(tokens, tokens) + inputs + cache
    products = len(schedule.steps) * tokens * counts.products if keeps_products else 0
    return 3 * (forward + counts.head(LOSS_ROWS)) + experts + learned + states + products


def training_tokens(placement: Placement, schedule: Schedule, longest: int, free: int) -> int:
    """The most tokens that a replica takes in one pass with a gradient, in `free` bytes."""
    need = partial(training_bytes, placement, schedule)
    if need(longest) > free:
        raise InputError(
            f"The gradient of one sequence of {longest:,} tokens needs "
            f"{need(longest) / 1e9:.2f} GB a device, and {free / 1e9:.2f} GB is free. "
            "Shorter prompts, fewer steps or a larger model axis need less." + memory_remedy()
        )
    most = longest + _TRAINED_CHUNKS * backend.hardware().chunk_sizes[-1]
    return max(longest, largest_fitting(most, need, SHARE * free))


def can_keep_products(placement: Placement, schedule: Schedule, tokens: int, free: int) -> bool:
    """Whether a gradient over so many tokens has the memory to compute no matmul twice."""
    return training_bytes(placement, schedule, tokens, keeps_products=True) <= SHARE * free
