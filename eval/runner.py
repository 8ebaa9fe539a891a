"""The one runner: an experiment in, a run folder out."""

import logging
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from eval.experiment import Cell, Experiment
from eval.run_folder import Record, RunFolder, Timing
from eval.summary import Row, summarise
from eval.tasks import Item
from jaxloop import Model, __version__, generate, hosts, load
from jaxloop.checkpoint.loading import agree_on_model
from jaxloop.errors import require_integer
from jaxloop.files import claimed, local_path
from jaxloop.footprint import Footprint, Workload
from jaxloop.generation.stopwatch import Stopwatch
from jaxloop.placement import Placement
from jaxloop.sharding import mesh_text
from jaxloop.terminal import progress_bar

logger = logging.getLogger(__name__)

_LIBRARIES = ("jax", "jaxlib", "flax", "orbax-checkpoint", "transformers", "tokenizers")


def run(
    experiment: Experiment,
    out: str | os.PathLike[str] | None = None,
    *,
    dtype: DTypeLike | None = None,
    mesh: str | Mesh | None = None,
    quantize: str | None = None,
    layout: str | None = None,
    batch_size: int | None = None,
) -> tuple[Path, list[Row]]:
    """Compute the records that the folder lacks. Return the folder, and the summary of all in it.

    On several hosts every process calls this, and process 0 alone touches the folder.
    """
    with ExitStack() as claim:
        with hosts.together():
            if batch_size is not None:
                batch_size = require_integer("batch_size", batch_size)
            path = None if out is None else local_path(out)
            placement = Placement.unplaced(experiment.config, dtype, layout, quantize)
            placement = placement.on_devices(mesh)
            asked = experiment.settings
            hosts.require_same(asked["config"] | asked | {"batch_size": batch_size})
            sizes = _batch_sizes(experiment, placement, batch_size)  # before any download
            settings = _settings(experiment, placement)
            named = hosts.from_first(lambda: str(path or RunFolder.default_path(settings)))
            folder = RunFolder(Path(named))
            if hosts.is_first():
                claim.enter_context(claimed(folder.path))
            stored = hosts.from_first(lambda: folder.resume(settings))

        held = {(method, name) for method, name in stored}  # JSON has made them lists
        total = sum(cell.items for cell in experiment.cells)
        done = total - sum(len(items) for _, items in _batches(experiment, sizes, held))
        if stored:
            others = f", and {len(stored) - done} others" if len(stored) > done else ""
            logger.info("%s already holds %d of the %d records%s.", named, done, total, others)
        if done < total:
            logger.info("Loading %s in %s", experiment.source.name, placement.precision)
            model = load(
                experiment.source, dtype=dtype, mesh=mesh, quantize=quantize, layout=layout
            )
            logger.info("Running on %(devices)d x %(device_kind)s, %(mesh)s", _hardware(model))
            hosts.from_first(
                lambda: folder.begin(settings, _details(experiment, model, batch_size))
            )
            with progress_bar("Replies", total) as advance:
                advance(done)
                for cell, items in _batches(experiment, sizes, held):
                    records, timing = _answer(experiment, model, cell, items, sizes[cell])
                    hosts.from_first(partial(folder.append, records, timing))
                    done += len(records)
                    advance(len(records))
                    logger.info("[%d/%d] %s", done, total, _describe(timing))
        rows = hosts.from_first(partial(_summary, experiment, folder))
    return folder.path, [Row(**row) for row in rows]


def _batch_sizes(
    experiment: Experiment, placement: Placement, given: int | None
) -> dict[Cell, int]:
    def size(cell: Cell) -> int:
        workload = Workload(len(cell.method.schedule.path), cell.prompt_tokens, cell.budget)
        return Footprint(placement).batch_size(workload, cell.items, given, loaded=False)

    return {cell: size(cell) for cell in experiment.cells}


def _batches(
    experiment: Experiment, sizes: dict[Cell, int], done: set[tuple[str, str]]
) -> Iterator[tuple[Cell, list[Item]]]:
    for cell, size in sizes.items():
        items = experiment.task.items(cell.length)
        waiting = (item for item in items if (cell.method.name, item.id) not in done)
        while batch := list(islice(waiting, size)):
            yield cell, batch


def _summary(experiment: Experiment, folder: RunFolder) -> list[dict[str, Any]]:
    rows = list(
        map(asdict, summarise(folder.records(), folder.timings(), experiment.task.constant))
    )
    folder.write_summary(rows)
    return rows


def _answer(
    experiment: Experiment, model: Model, cell: Cell, items: list[Item], batch_size: int
) -> tuple[list[Record], Timing]:
    """Each batch reads its own shared prefix, so no method is timed on another's work."""
    method, chat, stopwatch = cell.method, experiment.chat, Stopwatch()
    prompts = [experiment.prompt(cell, item) for item in items]
    replies = generate(
        model,
        [chat.encode(prompt) for prompt in prompts],
        schedule=method.schedule,
        max_new_tokens=cell.budget,
        batch_size=batch_size,
        stopwatch=stopwatch,
    )
    records = []
    for item, prompt, ids in zip(items, prompts, replies, strict=True):
        reply, cut_off = chat.decode(ids), len(ids) == cell.budget
        records.append(
            Record(
                **item._asdict(),
                method=method.name,
                prompt=prompt,
                reply=reply,
                prediction=experiment.task.read(reply, reasoning=method.reasoning, cut_off=cut_off),
                new_tokens=len(ids),
                finish="length" if cut_off else "stop",
            )
        )
    seconds = stopwatch.compile_seconds, stopwatch.run_seconds
    timing = Timing(method.name, cell.length, len(items), *seconds, **_hardware(model))
    return records, timing


def _describe(timing: Timing) -> str:
    return (
        f"{timing.method}, length {timing.length}: a batch of {timing.size} in "
        f"{timing.run_seconds:.1f} s, after {timing.compile_seconds:.1f} s of compilation"
    )


def _hardware(model: Model) -> dict[str, Any]:
    assert model.mesh is not None
    kind = model.mesh.devices.flat[0].device_kind
    return {"devices": model.mesh.size, "device_kind": kind, "mesh": mesh_text(model.mesh)}


def _settings(experiment: Experiment, placement: Placement) -> dict[str, Any]:
    """What `run.json` records that must stay the same when a run is carried on."""
    weights = agree_on_model(experiment.source, placement)
    return {
        "model": weights.name,
        "revision": weights.revision,
        "fingerprint": weights.fingerprint,
        "dtype": placement.dtype.name,
        "quantize": placement.quantize,
        **experiment.settings,
    }


def _details(experiment: Experiment, model: Model, batch_size: int | None) -> dict[str, Any]:
    """What `run.json` records that may change when a run is carried on."""
    versions = {"python": platform.python_version(), "jaxloop": __version__}
    versions |= {library: metadata.version(library) for library in _LIBRARIES}
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "loaded_from": experiment.source.name,
        "batch_size": batch_size,
        "layout": model.layout,
        "processes": jax.process_count(),
        **_hardware(model),
        "versions": versions,
    }
