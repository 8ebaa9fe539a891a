"""The one runner: an experiment in, a run folder out.

On several hosts every process makes the same calls, and process 0 alone touches the folder.
"""

from __future__ import annotations

import logging
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import cached_property, partial
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

import jax

from eval.analysis.summary import Row
from eval.experiment import Experiment
from eval.methods import Cell, described, style_of
from eval.report import Report, write_report
from eval.runs.batch import Batch
from eval.runs.folder import Loss, Record, RunFolder, Timing
from eval.runs.prose import loss_on_prose
from eval.runs.reading import reread
from eval.runs.settings import PLACES, Settings
from eval.tasks import Item
from eval.tasks.matching import READER
from jaxloop import Model, __version__, load
from jaxloop.checkpoint.loading import agree_on_model
from jaxloop.commands.app import typed
from jaxloop.errors import InputError, quote, require_integer
from jaxloop.generation.stopwatch import Stopwatch
from jaxloop.runtime import hosts
from jaxloop.runtime.footprint import Footprint, Workload
from jaxloop.runtime.placement import Placement
from jaxloop.runtime.sharding import mesh_text
from jaxloop.schedule import Schedule
from jaxloop.utils.files import claimed, local_path
from jaxloop.utils.terminal import progress_bar

logger = logging.getLogger(__name__)

Out = str | os.PathLike[str] | None
_LIBRARIES = ("jax", "jaxlib", "flax", "orbax-checkpoint", "transformers", "tokenizers", "scipy")
_CORRECTED = " An earlier release joined raw text wrongly, and the correction changes its tokens."


def run(
    experiment: Experiment, out: Out = None, *, batch_size: int | None = None, **placing: Any
) -> Report:
    """Compute the records that the folder lacks, and write its report.

    `placing` is `dtype`, `mesh`, `quantize` and `layout`, as in `jaxloop.load`.
    """
    with Runner(experiment, batch_size, placing).opened(experiment, out) as opened:
        opened.fill(experiment)
        return opened.finish()


class Runner:
    """An experiment's model on its devices. The weights are read once, when first needed."""

    def __init__(self, experiment: Experiment, batch_size: int | None, placing: dict[str, Any]):
        self._source, self._placing = experiment.source, placing
        with hosts.together():
            self.batch_size = None if batch_size is None else require_integer("batch", batch_size)
            self.placement = Placement.attached(experiment.config, **placing)
            asked = {k: v for k, v in experiment.settings.items() if k not in PLACES}
            hosts.require_same(asked["config"] | asked | {"batch_size": self.batch_size})
            for cell in experiment.cells:  # so that what cannot fit is refused before any download
                self.cell_batch(cell)

    @cached_property
    def model(self) -> Model:
        logger.info("Loading %s in %s", self._source.name, self.placement.precision)
        model = load(self._source, **self._placing)
        logger.info("Running on %(devices)d x %(device_kind)s, %(mesh)s", self.hardware)
        return model

    @property
    def hardware(self) -> dict[str, Any]:
        mesh = self.placement.mesh
        assert mesh is not None
        kind = jax.devices()[0].device_kind
        return {"devices": mesh.size, "device_kind": kind, "mesh": mesh_text(mesh)}

    def cell_batch(self, cell: Cell) -> int:
        """In sequences, of which an item takes one for each chain or choice."""
        steps, tokens = len(cell.method.schedule.path), cell.prompt_tokens + cell.scored
        workload = Workload(steps, tokens, cell.budget, scored=cell.scored)
        return Footprint(self.placement).batch_size(
            workload, cell.items * cell.sequences, self.batch_size, loaded="model" in vars(self)
        )

    @contextmanager
    def opened(
        self, experiment: Experiment, out: Out, kind: str = "eval", **more: Any
    ) -> Iterator[Run]:
        """Claim a folder for this experiment and `more` settings, unless it holds another run."""
        with ExitStack() as claim:
            with hosts.together():
                path = None if out is None else local_path(out)
                hosts.require_same({"kind": kind} | more)
                settings = {"kind": kind} | self._weights | experiment.settings | more
                named = hosts.from_first(lambda: str(path or RunFolder.default_path(settings)))
                folder = RunFolder(Path(named))
                if hosts.is_first():
                    claim.enter_context(claimed(folder.path))
                    folder.resume(settings)
            yield Run(self, folder, settings)

    def details(self) -> dict[str, Any]:
        """What `run.json` records that may change when a run is carried on."""
        versions = {"python": platform.python_version(), "jaxloop": __version__}
        versions |= {library: metadata.version(library) for library in _LIBRARIES}
        return {
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "loaded_from": self._source.name,
            "batch_size": self.batch_size,
            "layout": self.placement.layout,
            "processes": jax.process_count(),
            **self.hardware,
            "versions": versions,
        }

    @cached_property
    def _weights(self) -> Settings:
        weights = agree_on_model(self._source, self.placement)
        return {
            "model": weights.name,
            "revision": weights.revision,
            "fingerprint": weights.fingerprint,
            "dtype": self.placement.dtype.name,
            "quantize": self.placement.quantize,
        }


@dataclass(frozen=True)
class Run:
    """A claimed folder, and the runner that fills it."""

    runner: Runner
    folder: RunFolder
    settings: Settings

    def begin(self, cells: tuple[Cell, ...] = ()) -> None:
        """Record the settings, and that these cells are asked for."""
        settings = self.settings | described(cell.method for cell in cells)
        plan = {cell.key: cell.items for cell in cells}
        details = self.runner.details()
        hosts.from_first(partial(self.folder.begin, settings, plan, typed.get(), details))

    def append(self, *rows: Any) -> None:
        hosts.from_first(partial(self.folder.append, *rows))

    def read(self, kind: type[Any]) -> list[Any]:
        """The stored rows of this type, in every process."""
        stored = hosts.from_first(lambda: list(map(asdict, self.folder.read(kind))))
        return [kind(**row) for row in stored]

    def fill(self, experiment: Experiment, batch_size: int | None = None) -> None:
        """Compute the records of its cells that the folder lacks."""
        held = {(method, id) for method, id in hosts.from_first(partial(self._held, experiment))}

        def waiting(cell: Cell) -> Iterator[Item]:
            items = experiment.items(cell.length)
            return (item for item in items if (cell.method.name, item.id) not in held)

        total = sum(cell.items for cell in experiment.cells)
        done = total - sum(1 for cell in experiment.cells for _ in waiting(cell))
        if done:
            logger.info("%s already holds %d of the %d records.", self.folder.path, done, total)
        model = self.runner.model if done < total else None
        self.begin(experiment.cells)
        hosts.from_first(partial(reread, self.folder, experiment.task))
        if model is None:
            return
        self.score_prose(experiment, (cell.method.schedule for cell in experiment.cells))
        with progress_bar("Replies", total) as advance:
            advance(done)
            for cell in experiment.cells:
                size, items = batch_size or self.runner.cell_batch(cell), waiting(cell)
                while batch := list(islice(items, max(1, size // cell.sequences))):
                    watch = Stopwatch()
                    records = experiment.answerer.answer(Batch(model, cell, batch, size, watch))
                    seconds = watch.compile_seconds, watch.run_seconds
                    timing = Timing(*cell.key, len(batch), *seconds, **self.runner.hardware)
                    self.append(timing, *records)  # so that no stored record is without a timing
                    done += len(records)
                    advance(len(records))
                    logger.info("[%d/%d] %s", done, total, _describe(timing))

    def score_prose(self, experiment: Experiment, schedules: Iterable[Schedule]) -> None:
        """Store the loss on prose of these schedules and, beside them, of the plain model."""
        plain = Schedule.parse(None, experiment.config.num_layers)
        if loops := [each for each in dict.fromkeys(schedules) if each != plain]:
            held = {loss.schedule for loss in self.read(Loss)}
            if lacking := [each for each in (plain, *loops) if str(each) not in held]:
                logger.info("Scoring a page of prose under %d schedules", len(lacking))
                self.append(*loss_on_prose(self.runner.model, experiment.chat, lacking))

    def finish(self) -> Report:
        def written() -> list[Any]:
            _, title, verdict, rows = write_report(self.folder.path)
            return [title, verdict, list(map(asdict, rows))]

        title, verdict, rows = hosts.from_first(written)
        return Report(self.folder.page, title, verdict, [Row(**row) for row in rows])

    def _held(self, experiment: Experiment) -> list[tuple[str, str | int]]:
        """The method and id of each stored record, whose item and prompt must not have changed."""
        task, held = experiment.task, []
        items = {item.id: item for length in task.lengths for item in task.items(length)}
        styles = {cell.method.style for cell in experiment.cells}
        for record in self.folder.read(Record):
            held.append((record.method, record.id))
            if (item := items.get(record.id)) is None:
                continue
            stored = record.length, record.input, record.target, *(record.choices or ())
            if stored != (asked := (*item[1:], *task.choices_of(item))):
                problem = f"is {quote(stored[1:])}, not {quote(asked[1:])}."
            elif (style := style_of(record.method)) not in styles:
                continue
            elif record.prompt != (prompt := experiment.prompt(style, item)):
                problem = f"has the prompt {quote(record.prompt, 60)}, not {quote(prompt, 60)}."
                problem += _CORRECTED if record.reader < READER else ""
            else:
                continue
            raise InputError(
                f"{self.folder.path} holds a run whose item {record.id} {problem} It is left as it "
                "is; choose another folder."
            )
        return held


def _describe(timing: Timing) -> str:
    length = "" if timing.length is None else f", length {timing.length}"
    return (
        f"{timing.method}{length}: a batch of {timing.size} in "
        f"{timing.run_seconds:.1f} s, after {timing.compile_seconds:.1f} s of compilation"
    )
