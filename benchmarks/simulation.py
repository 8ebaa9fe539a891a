"""`python -m benchmarks.simulation`: the real scheduler on a device that only counts its work."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from typer import Option

from benchmarks.shapes import shape_named
from jaxloop import InputError, Schedule
from jaxloop.commands import flags
from jaxloop.commands.app import run_alone
from jaxloop.engine.chunks import Prefill
from jaxloop.engine.limits import EngineLimits
from jaxloop.engine.requests import ReplyRequest
from jaxloop.engine.scheduler import Decode, Scheduler
from jaxloop.schedule.stack import DEFAULT_LOOP

_STOP, _PROMPT, _TOKEN_LIMIT = 1, 192, 4096


@dataclass
class Simulated:
    """The work of one replica."""

    decoding_steps: int = 0
    computed_rows: int = 0  # over all those steps, with the padding
    prefilled: int = 0  # tokens, without the chunks' padding
    chunks: int = 0
    pages: int = 0


def chain_lengths(chains: int) -> np.ndarray:
    return np.random.default_rng(0).integers(100, 1201, chains)


def simulate(
    lengths: np.ndarray, limits: EngineLimits, on_decode: Callable[[Decode], None] = lambda _: None
) -> Simulated:
    """Count the scheduler's work on replies of these lengths, which include the stop token."""
    scheduler = Scheduler(limits)
    done = Simulated()
    for prompt in np.random.default_rng(0).integers(9999, size=(len(lengths), _PROMPT), dtype="i4"):
        scheduler.add(ReplyRequest(prompt, _TOKEN_LIMIT, {_STOP}))
    while scheduler.has_work:
        work = scheduler.plan()
        if isinstance(work, Prefill):
            rows = [piece.sequence for piece in work.pieces if piece.is_last]
            steps = 1
            done.chunks += 1
            done.prefilled += int(np.count_nonzero(work.chunk.ends))
        else:
            (rows,) = work.rows
            steps = work.steps
            run = min(steps, max(lengths[row.id] - len(row.reply) for row in rows))
            done.decoding_steps += run
            done.computed_rows += run * work.size
            on_decode(work)
        done.pages = work.capacities[0]
        for row in rows:
            last_step = lengths[row.id] - len(row.reply) - 1
            tokens = [_STOP if step == last_step else 0 for step in range(steps)]
            scheduler.extend(0, row, tokens, [0] * steps)
    return done


def in_fixed_batches(lengths: np.ndarray, size: int) -> int:
    """The decoding steps if no request starts until the batch before it has ended."""
    batches = (lengths[start : start + size] for start in range(0, len(lengths), size))
    return sum(int(batch.max()) - 1 for batch in batches)


def gpu_limits(
    shape: str, quantize: str | None, gigabytes: float, loop: str, chains: int
) -> EngineLimits:
    from jaxloop.devices import backend
    from jaxloop.devices.published import usable_bytes
    from jaxloop.engine.footprint import Footprint
    from jaxloop.engine.workload import Workload
    from jaxloop.placement import Placement

    config = shape_named(shape)
    workload = Workload.of(Schedule.parse(loop, config.num_layers), _PROMPT, _TOKEN_LIMIT, chains)
    with backend.assuming("gpu"):
        placement = Placement.unplaced(config, None, None, quantize)
        free = usable_bytes("gpu", gigabytes) - placement.weight_bytes()
        limits = Footprint(placement).within(workload._replace(draft=0), None, free)
    if limits is None:
        raise InputError(f"The weights and one chain do not fit in {gigabytes:g} GB.")
    return limits


def command(
    shape: Annotated[str, Option(metavar="SIZE", help="A Qwen2.5 shape.")] = "72B",
    device_memory: Annotated[float, Option(metavar="GB", min=1, max=1e5, help="A GPU's.")] = 141,
    loop: Annotated[str, Option(metavar="SCHEDULE", help="The schedule.")] = DEFAULT_LOOP,
    chains: Annotated[int, Option(metavar="N", min=1, max=100_000, help="Requests.")] = 600,
    fixed_batch: Annotated[int, Option(metavar="N", min=1, help="To compare with.")] = 5,
    quantize: flags.Quantize = None,
) -> None:
    """Count the decoding steps for chains of 100 to 1,200 tokens, with a token limit of 4,096.

    Their prompts have 192 tokens and share none. No model runs, so nothing is timed or drafted.
    """
    lengths = chain_lengths(chains)
    limits = gpu_limits(shape, quantize, device_memory, loop, chains)
    device = simulate(lengths, limits)
    fixed = in_fixed_batches(lengths, fixed_batch)
    steps = device.decoding_steps
    again = device.prefilled - chains * _PROMPT
    print(f"A simulation of {chains:,} chains, with {lengths.sum():,} new tokens in all")
    used = device.pages * limits.page
    most = limits.pools[0].pages * limits.page
    print(f"Cache: {used:,} tokens, of the {most:,} that fit")
    print(f"Decoding steps: {steps:,}, with {(lengths - 1).sum() / steps:.0f} live rows on average")
    print(f"Rows computed for each live row: {device.computed_rows / (lengths - 1).sum():.2f}")
    print(f"In fixed batches of {fixed_batch}: {fixed:,}, or {fixed / steps:.1f} times as many")
    print(f"Prefill: {device.chunks:,} chunks, with {again:,} tokens read again after preemption")


if __name__ == "__main__":
    run_alone(command, "python -m benchmarks.simulation", "")
