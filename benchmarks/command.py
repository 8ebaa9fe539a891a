"""The flags, and the order of the measurements."""

import os
import platform
import tempfile
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from time import monotonic
from typing import Annotated, Any

from typer import Exit, Option

from benchmarks import few_shot
from benchmarks.isolation import Processes
from benchmarks.limit import least_seconds
from benchmarks.report import LEGEND, merged, print_results
from benchmarks.shapes import SHAPES, shape_named
from benchmarks.work import Result, Settings
from jaxloop import InputError, Schedule
from jaxloop.checkpoint.hf_config import read_config
from jaxloop.checkpoint.manifest import is_converted
from jaxloop.checkpoint.source import Source
from jaxloop.commands import flags
from jaxloop.defaults import SMALL_MODEL
from jaxloop.devices.published import Rates
from jaxloop.schedule.stack import DEFAULT_LOOP
from jaxloop.utils.options import require_choice

PARTS = ("passes", "job", *few_shot.JOBS)
SIDES = {"eager": False, "compiled": True}

EPILOG = """Examples:

    python -m benchmarks
    python -m benchmarks --parts choices,chains --choices arc.parquet --chains gsm8k.jsonl
    python -m benchmarks --shape 7B --parts passes --peers none --minutes 7.5
    python -m benchmarks --shape 72B --quantize int8 --peers none --parts passes
"""


def _file(text: str) -> Any:
    return Option(metavar="FILE", exists=True, dir_okay=False, help=text)


def command(
    model: flags.ModelFlag = None,
    shape: Annotated[
        str | None,
        Option(metavar="SIZE", help=f"Random weights at a Qwen2.5 shape: {', '.join(SHAPES)}."),
    ] = None,
    loop: Annotated[str, Option(metavar="SCHEDULE", help="The schedule.")] = DEFAULT_LOOP,
    parts: Annotated[str, Option(metavar="NAMES", help=f"Some of {', '.join(PARTS)}.")] = ",".join(
        PARTS
    ),
    peers: Annotated[
        str, Option(metavar="NAMES", help="transformers' modes, or none.")
    ] = "eager,compiled",
    batch_size: Annotated[
        int | None,
        Option(metavar="N", min=2, help="A full batch.", show_default="16 on a CPU, otherwise 100"),
    ] = None,
    samples: Annotated[int, Option(metavar="N", min=1, help="Strings a length, for the job.")] = 48,
    repeats: Annotated[int, Option(metavar="N", min=1, help="Timed runs of each.")] = 3,
    minutes: Annotated[
        float | None, Option(metavar="M", min=0, help="Stop then, and report what is finished.")
    ] = None,
    choices: Annotated[Path | None, _file("Rows in ARC's form, as Parquet or JSONL.")] = None,
    chains: Annotated[Path | None, _file("Rows in GSM8K's form, as Parquet or JSONL.")] = None,
    chain_shots: Annotated[Path | None, _file("Such rows, for the chains' shots.")] = None,
    dtype: flags.Dtype = None,
    mesh: flags.MeshFlag = None,
    quantize: flags.Quantize = None,
    layout: flags.Layout = None,
) -> None:
    """Time jaxloop beside transformers and the hardware's limit, and check that they agree.

    passes is a prefill, and decoding at batch 1 and at a full batch. job is the whole counting
    command. choices and chains are few-shot jobs of lm-evaluation-harness, on generated rows
    unless you name files. It exits 1 if a side fails, or if its tokens or scores do not pass the
    check.
    """
    processes = Processes(None if minutes is None else monotonic() + 60 * minutes)
    wanted = [require_choice("part", part.strip(), PARTS) for part in parts.lower().split(",")]
    sides = [] if peers.lower() == "none" else peers.lower().split(",")
    sides = [require_choice("peer", side.strip(), (*SIDES,)) for side in sides]
    if shape is not None and model is not None:
        raise InputError("Give --model or --shape, not both.")
    if chain_shots is not None and (chains is None or chains.suffix != chain_shots.suffix):
        raise InputError("--chain-shots needs --chains, in a file of the same kind.")

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "torch")  # so that it starts cold too
        name: str | None
        if shape is None:
            source = Source.find(SMALL_MODEL if model is None else model)
            if is_converted(source.folder):
                raise InputError("transformers cannot read a converted folder. Give its source.")
            if source.adapter is not None:
                raise InputError("Merge the adapter first, with jaxloop export --loop none.")
            name, config = source.name, read_config(source)
        else:
            needs_files = sides or {"job", *few_shot.JOBS} & {*wanted}
            name = str(folder / "model") if needs_files else None
            config = shape_named(shape)
        schedule = Schedule.parse(loop, config.num_layers)
        started = processes.run(
            "JAX's start", "ours:choices", config, dtype, mesh, layout, quantize
        )
        if shape is not None and name is not None:
            processes.run("the random weights", "shapes:save_random", config, Path(name))
        if processes.failed or processes.out_of_time:
            raise InputError("Nothing was measured: the time ran out, or the start failed.")
        chosen = started[0]
        device = chosen.pop("device")
        batch = batch_size or (16 if chosen["platform"] == "cpu" else 100)
        settings = Settings(
            name,
            config,
            schedule,
            **chosen,
            batch=batch,
            repeats=repeats,
            samples=samples,
            quantize=quantize,
        )
        rates = _rates(processes, settings)
        results: list[Result] = []
        if "passes" in wanted:
            results += _passes(processes, settings, sides)
        if "job" in wanted:
            results += _jobs(processes, settings, sides, folder)
        for part, files in (("choices", (choices, None)), ("chains", (chains, chain_shots))):
            if part in wanted:
                few_shot.write_task(few_shot.JOBS[part], folder / part, *files)
                results += _few_shot(processes, settings, folder / part, bool(sides))

    _print_heading(
        f"random weights at {shape}'s shape" if shape else str(name), device, settings, rates
    )
    limits = {work.name: least_seconds(settings, rates, work) for work in settings.passes if rates}
    print_results(merged(results), limits)
    print(LEGEND)
    for problem, labels in (("Out of time", processes.out_of_time), ("Failed", processes.failed)):
        if labels:
            print(f"\n{problem}: {'; '.join(labels)}.")
    if processes.failed or not all(result.agrees for result in results):
        raise Exit(1)


def _rates(processes: Processes, settings: Settings) -> Rates | None:
    """A device's rates, each the better of JAX's and torch's. torch cannot measure a TPU."""
    measured = processes.run("JAX's rates", "limit:jax_rates", settings)
    if settings.platform != "tpu":
        measured += processes.run("torch's rates", "limit:torch_rates", settings)
    if not measured:
        return None
    return Rates(
        max(rates.bytes_a_second for rates in measured), max(rates.flops for rates in measured)
    )


def _few_shot(
    processes: Processes, settings: Settings, folder: Path, with_peer: bool
) -> list[Result]:
    """Time the few-shot job that the folder is named after. The sides take turns."""
    job = few_shot.JOBS[folder.name]
    results: list[Result] = []
    for _ in range(settings.repeats):
        ours = processes.run(f"jaxloop's {job.name}", "few_shot:ours", settings, job, folder)
        if not ours:
            break
        results += ours
        if with_peer:
            label = f"lm-eval's {job.name}"
            results += processes.run(label, "few_shot:peer", settings, job, folder)
    return results


def _passes(processes: Processes, settings: Settings, sides: list[str]) -> list[Result]:
    unchecked = processes.run("jaxloop's passes", "ours:passes", settings)
    if not sides:  # so no check is owed
        return [replace(result, agrees=True) for result in unchecked]
    results: list[Result] = []
    for side in sides:
        label = f"transformers' {side} passes"
        results += processes.run(label, "peer:passes", settings, SIDES[side], unchecked)
        checked = {result.work for result in results if result.side == "jaxloop"}
        unchecked = [result for result in unchecked if result.work not in checked]
    return unchecked + results


def _jobs(processes: Processes, settings: Settings, sides: list[str], folder: Path) -> list[Result]:
    """Time the counting job. The sides take turns, so that a busy spell of the machine slows both.

    The compiled peer goes last and once, because it compiles for minutes.
    """
    results: list[Result] = []
    for repeat in range(settings.repeats):
        results += processes.run("jaxloop's job", "ours:job", settings, folder / f"run{repeat}")
        if not results:
            return []
        if "eager" in sides:
            label = "transformers' eager job"
            results += processes.run(label, "peer:job", settings, False, folder / "run0")
    if "compiled" in sides:
        label = "transformers' compiled job"
        results += processes.run(label, "peer:job", settings, True, folder / "run0")
    return results


def _print_heading(name: str, device: str, settings: Settings, rates: Rates | None) -> None:
    packages = ("jax", "torch", "transformers")
    versions = (f"{package} {metadata.version(package)}" for package in packages)
    weights = " ".join(filter(None, (settings.layout, settings.quantize, "weights")))
    print(f"{name}, {settings.schedule}, {settings.dtype}, {weights}")
    print(f"{device} ({settings.mesh}), with {os.cpu_count()} {platform.machine()} cores")
    print(", ".join(versions))
    if settings.mesh != "data=1,model=1" or settings.platform == "tpu":
        print("The hardware differs: transformers has one GPU, or else the CPU")
    if rates:
        bandwidth, flops = (f"{rate / 1e9:,.0f}" for rate in rates)
        print(f"A device reads {bandwidth} GB/s and multiplies at {flops} GFLOP/s")
    print()
