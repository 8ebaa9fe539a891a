"""An engine for requests that are not known in advance, as in a conversation or a server."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from jaxloop.devices import backend
from jaxloop.devices.sharding import data_size
from jaxloop.engine.engine import Engine
from jaxloop.engine.footprint import Footprint
from jaxloop.engine.limits import LOOKAHEAD, EngineLimits
from jaxloop.engine.precompiler import Precompiler
from jaxloop.engine.requests import ReplyRequest, Sampler
from jaxloop.engine.workload import Workload
from jaxloop.errors import InputError
from jaxloop.model.decoder import Model
from jaxloop.placement import Placement
from jaxloop.schedule import Schedule

logger = logging.getLogger(__name__)

_STEPS_A_PIECE = 8  # the most tokens of a row that are decoded before any is shown
_LEAST_CONTEXT = 256
_PRECOMPILED_TOKENS = 16  # enough for a reply to be drafted
_ORDINARY: list[dict[str, Any]] = [  # each of these ways to choose a token has its own programs
    {"sampler": sampler, "scores_reply": is_scored, "scores_prompt": is_scored}
    for sampler in (Sampler(), Sampler(1.0), Sampler(1.0, top_p=0.9))
    for is_scored in (False, True)
]


def online_limits(
    model: Model,
    schedules: Sequence[Schedule],
    rows: int | None,
    context: int | None = None,
    draft: int | None = None,
) -> tuple[EngineLimits, int]:
    """The limits of one engine for all these schedules, and the most tokens of a sequence.

    By default that context is the model's, halved until one sequence fits.
    """
    most = model.config.context_length
    if context is not None and not 2 < context <= most:
        raise InputError(f"The context must be from 3 to the model's {most:,} tokens.")
    tried = context or most
    while True:
        try:
            limits = _limits(model, schedules, rows, tried, draft)
            break
        except InputError:
            if context is not None or tried // 2 < _LEAST_CONTEXT:
                raise
            tried //= 2
    if context is None and tried < most:
        logger.warning(f"The memory holds a context of {tried:,} of the model's {most:,} tokens.")
    return limits, tried


def precompile(model: Model, schedules: Sequence[Schedule], limits: EngineLimits) -> None:
    """Compile the programs of ordinary requests, at every size of chunk and of batch."""
    engine = Engine(model, schedules, limits, Precompiler())
    random = np.random.default_rng(0)
    token_limit = min(_PRECOMPILED_TOKENS, limits.longest)
    for schedule, options in product(range(len(schedules)), _ORDINARY):
        batches = [(rows * limits.replicas, 1, token_limit) for rows in limits.batch_sizes]
        chunks = [
            (1, min(size, limits.longest), 1) for size in (*limits.smaller_chunks, limits.chunk)
        ]
        for count, length, tokens in batches + chunks:
            for prompt in random.integers(
                model.config.vocab_size, size=(count, length), dtype=np.int32
            ):
                engine.add(ReplyRequest(prompt, tokens, schedule=schedule, **options))
            for _ in engine.run():
                pass


def _limits(
    model: Model, schedules: Sequence[Schedule], rows: int | None, context: int, draft: int | None
) -> EngineLimits:
    """One sequence may fill the context. Most are short, so the KV cache starts small and grows."""
    placement = Placement.of(model)
    sequences = rows or backend.hardware().most_rows * data_size(model.mesh)
    # Two tokens are the shortest reply that decodes.
    each = [Workload.of(own, context - 2, 2, sequences, sequences * LOOKAHEAD) for own in schedules]
    workload, slots = _sharing_slots(each, placement)
    limits = Footprint(placement).limits(workload._replace(is_open=True, draft=draft), rows)
    doubling = (min(2**power, limits.rows) for power in range(limits.rows.bit_length() + 1))
    return replace(
        limits,
        smaller_chunks=tuple(size for size in limits.hardware.chunk_sizes if size < limits.chunk),
        steps=1 if rows == 1 else min(limits.steps, _STEPS_A_PIECE),
        batch_sizes=tuple(dict.fromkeys(doubling)),
        slots=slots,
    )


def _sharing_slots(
    workloads: Sequence[Workload], placement: Placement
) -> tuple[Workload, tuple[tuple[int, ...], ...]]:
    """One workload that holds any of these, and where each one's slots lie among its own.

    A slot is shared only by layers with the same window, since that decides its pool.
    """
    layers: list[int] = []  # of the shared slots that decoding needs
    by_workload = []
    for workload in workloads:
        taken: list[int] = []
        for layer in workload.slot_layers:
            window = placement.window(layer)
            alike = (slot for slot, its in enumerate(layers) if placement.window(its) == window)
            taken.append(next((slot for slot in alike if slot not in taken), len(layers)))
            if taken[-1] == len(layers):
                layers.append(layer)
        by_workload.append(taken)
    first = max(1, len(layers))  # of the slots that only prompts use
    for_prompts = range(first, first + max(w.slots - max(1, len(w.slot_layers)) for w in workloads))
    merged = workloads[0]._replace(
        steps=max(workload.steps for workload in workloads),
        slots=for_prompts.stop,
        slot_layers=tuple(layers),
        reuses_kv=any(workload.reuses_kv for workload in workloads),
        state_slots=max(workload.state_slots for workload in workloads),
        readouts=max(workload.readouts for workload in workloads),
    )
    return merged, tuple((*taken, *for_prompts) for taken in by_workload)
