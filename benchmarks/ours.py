"""jaxloop's side, through `load`, `generate` and the counting command."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import jaxloop
from benchmarks.work import JOB, Pass, Result, Settings, cold_process, resident_bytes
from eval.store.entries import Timing
from eval.store.folder import RunFolder


def choices(
    config: jaxloop.Config,
    dtype: str | None,
    mesh: str | None,
    layout: str | None,
    quantize: str | None,
) -> Iterator[dict[str, str]]:
    """The hardware, and what `load` will choose on it."""
    import jax

    from jaxloop.devices.sharding import mesh_text
    from jaxloop.placement import Placement

    chosen = Placement.attached(config, dtype, mesh, quantize, layout)
    yield {
        "dtype": chosen.dtype.name,
        "mesh": mesh_text(chosen.mesh),
        "layout": chosen.layout,
        "platform": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
    }


def passes(settings: Settings) -> Iterator[Result]:
    from jaxloop.check.random_store import random_model
    from jaxloop.placement import Placement

    if settings.model is None:
        model = random_model(Placement.attached(settings.config, **settings.placing))
    else:
        model = jaxloop.load(settings.model, **settings.placing)
    for work in settings.passes:
        result = _measure(model, work, settings.schedule, settings.repeats)
        yield replace(result, check="not checked", agrees=False)  # until the peer has scored it


def job(settings: Settings, out: Path) -> Iterator[Result]:
    """Time the counting command from the interpreter's start, with an empty compilation cache."""
    flags = {
        "model": settings.model,
        "loop": settings.schedule,
        "lengths": "30,80",
        "samples": settings.samples,
        "max-new-tokens": settings.job_token_limits["baseline"],
        "cot-tokens": settings.job_token_limits["cot"],
        "out": out,
    } | settings.placing
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    command = [sys.executable, "-m", "eval.counting", *arguments]
    seconds, peak = cold_process(command, settings)
    compiling = sum(timing.compile_seconds for timing in RunFolder(out).read(Timing))
    yield Result(JOB, "jaxloop", [seconds], compiling, peak)


def _measure(
    model: "jaxloop.Model", work: Pass, schedule: jaxloop.Schedule, repeats: int
) -> Result:
    """Time one pass by the wall clock, without its compilation.

    A pass that decodes gives the seconds a token. Decoding is all that follows the prefill, the
    host's work too.
    """
    import jax

    prompts = work.prompts(model.config)
    result = Result(work.name, "jaxloop", [])
    for repeat in range(repeats):
        stopwatch = jaxloop.Stopwatch()
        started = perf_counter()
        replies = jaxloop.generate(
            model,
            prompts,
            schedule=schedule,
            max_new_tokens=work.new_tokens,
            stop_ids=(),
            draft=0,  # replies to random prompts repeat themselves, which would flatter drafts
            batch_size=work.batch,
            stopwatch=stopwatch,
        )
        seconds = perf_counter() - started
        if repeat == 0:
            result.compile_seconds = stopwatch.compile_seconds
            seconds -= stopwatch.compile_seconds
        if work.new_tokens > 1:
            before = stopwatch.run_seconds - stopwatch.by_work["decode"]
            seconds = (seconds - before) / (work.new_tokens - 1)
        result.seconds.append(seconds)
    stats = jax.devices()[0].memory_stats()
    result.peak_bytes = stats["peak_bytes_in_use"] if stats else resident_bytes()
    result.replies = work.checked(replies)
    return result
