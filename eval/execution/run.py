"""Fills a run folder. `OpenRun.compute_missing` is the one loop that computes what a folder lacks.

On several hosts every process makes the same calls, and process 0 alone touches the folder.
"""

from __future__ import annotations

import logging
import os
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import jax

from eval.execution.batch import Batch
from eval.execution.compiling import compiling_meanwhile
from eval.execution.progress import RunProgress
from eval.execution.resuming import require_same_items
from eval.experiment import Experiment
from eval.methods import Cell, described
from eval.models import InMemory, Placing
from eval.naming import Naming
from eval.prose import loss_on_prose
from eval.store.entries import Key, Loss, Record, Timing, by_name
from eval.store.folder import RunFolder
from eval.store.settings import LOCATION_KEYS, Settings
from eval.tasks import Item
from jaxloop import Model, Stopwatch, __version__
from jaxloop.commands.app import typed
from jaxloop.devices import hosts
from jaxloop.devices.sharding import mesh_text
from jaxloop.engine.footprint import Footprint
from jaxloop.engine.workload import Workload
from jaxloop.errors import require_integer
from jaxloop.schedule import Schedule
from jaxloop.utils.files import claimed, local_path
from jaxloop.utils.terminal import status_bar

logger = logging.getLogger(__name__)

T = TypeVar("T")
Out = str | os.PathLike[str] | None
_LIBRARIES = ("jax", "jaxlib", "flax", "orbax-checkpoint", "transformers", "tokenizers", "scipy")
_SEQUENCES_AT_ONCE = 8192  # in one `Batch`, whose prompts are held as tokens in one prefix tree
_REPORTS = 10  # the most lines of progress that are logged for each method and length


class Runner:
    """An experiment's model on its devices. The weights are read once, when first needed."""

    def __init__(
        self,
        experiment: Experiment,
        batch_size: int | None,
        placing: Placing,
        draft: int | None = None,
        *,
        trains: bool = False,
    ):
        self._source = experiment.source
        self._placing = placing
        self._is_compact = not trains  # a gradient has no kernel that reads narrow weights
        with hosts.together():
            self.batch_size = None if batch_size is None else require_integer("batch", batch_size)
            self.draft = None if draft is None else require_integer("draft", draft, least=0)
            self.placement = self._source.placement(placing, compact=self._is_compact)
        self.admit(experiment)

    def admit(self, experiment: Experiment) -> None:
        """Refuse an experiment on which the hosts differ, or that cannot fit in memory."""
        with hosts.together():
            settings = experiment.settings
            shared = {name: value for name, value in settings.items() if name not in LOCATION_KEYS}
            hosts.require_same(
                shared["config"] | shared | {"batch_size": self.batch_size, "draft": self.draft}
            )
            for cell in experiment.cells:  # so that what cannot fit is refused before any download
                self._require_room(cell)

    @cached_property
    def model(self) -> Model:
        logger.info("Loading %s in %s", self._source.name, self.placement.precision)
        model = self._source.load(self._placing, compact=self._is_compact)
        logger.info("Running on %(devices)d x %(device_kind)s, %(mesh)s", self.hardware)
        return model

    def load(
        self, experiment: Experiment, items: dict[Cell, list[Item]], batch_size: int | None
    ) -> Model:
        """The model. If it must be read first, the programs for `items` are compiled meanwhile."""
        if "model" in vars(self) or isinstance(self._source, InMemory):
            return self.model
        first = [(cell, its[: _items_at_once(cell)]) for cell, its in items.items() if its]
        batch_size = batch_size or self.batch_size
        with compiling_meanwhile(experiment, self.placement, first, batch_size, self.draft):
            return self.model

    @property
    def hardware(self) -> dict[str, Any]:
        mesh = self.placement.mesh
        return {
            "devices": 1 if mesh is None else mesh.size,
            "device_kind": jax.devices()[0].device_kind,
            "mesh": mesh_text(mesh),
        }

    def _require_room(self, cell: Cell) -> None:
        tokens_read = cell.prompt_tokens + cell.scored
        new_tokens = 0 if cell.scored else cell.token_limit
        workload = Workload.of(cell.method.schedule, tokens_read, new_tokens)
        Footprint(self.placement).limits(workload, loaded=isinstance(self._source, InMemory))

    @contextmanager
    def opened(
        self, experiment: Experiment, out: Out, kind: str = "eval", **more: Any
    ) -> Iterator[OpenRun]:
        """Claim a folder for this experiment, and refuse one that holds a different run.

        `kind` and `more` are stored in the run's settings, beside the experiment's own.
        """
        with ExitStack() as claim:
            with hosts.together():
                path = None if out is None else local_path(out)
                hosts.require_same({"kind": kind} | more)
                settings: Settings = {"kind": kind}
                settings |= self._weights | experiment.settings | more
                settings["digests"] = self._source.digests() | settings["digests"]
                chosen = hosts.from_first(lambda: str(path or RunFolder.default_path(settings)))
                folder = RunFolder(Path(chosen))
                if hosts.is_first():
                    claim.enter_context(claimed(folder.path))
                    folder.resume(settings)
            yield OpenRun(self, folder, settings)

    def details(self) -> dict[str, Any]:
        """The facts in `run.json` that, unlike settings, may change when a run is carried on."""
        versions = {"python": platform.python_version(), "jaxloop": __version__}
        versions |= {library: metadata.version(library) for library in _LIBRARIES}
        return {
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "loaded_from": self._source.name,
            "batch_size": self.batch_size,
            "draft": self.draft,
            "layout": self.placement.layout,
            "processes": jax.process_count(),
            **self.hardware,
            "versions": versions,
        }

    @cached_property
    def _weights(self) -> Settings:
        weights = self._source.identity(self.placement)
        return {
            "model": weights.name,
            "revision": weights.revision,
            "fingerprint": weights.fingerprint,
            "dtype": self.placement.dtype.name,
            "quantize": self.placement.quantize,
        }


@dataclass(frozen=True)
class OpenRun:
    """A claimed folder, and the runner that fills it."""

    runner: Runner
    folder: RunFolder
    settings: Settings
    _stored_keys: dict[type, set[Key]] = field(default_factory=dict)  # by the type of entry

    def begin(self, cells: tuple[Cell, ...] = (), naming: Naming | None = None) -> None:
        """Record the settings, and that these cells are asked for."""
        settings = self.settings | described(cell.method for cell in cells)
        plan = {cell.key: cell.items for cell in cells}
        details = self.runner.details()
        naming = naming or replace(Naming.of([cell.method for cell in cells]), asked=())
        hosts.from_first(partial(self.folder.begin, settings, plan, typed.get(), details, naming))

    def read(self, kind: type[Any]) -> list[Any]:
        """The stored entries of this type. Every process gets them."""
        stored = hosts.from_first(lambda: list(map(asdict, self.folder.read(kind))))
        return [kind(**fields) for fields in stored]

    def lacking(self, kind: type[Any], wanted: Mapping[Key, T]) -> list[T]:
        """The work in `wanted` whose result is not yet among the stored entries of this type."""

        def read_keys() -> list[Key]:
            return [key for entry in self.folder.read(kind) for key in entry.keys]

        if kind not in self._stored_keys:
            self._stored_keys[kind] = set(map(tuple, hosts.from_first(read_keys)))
        return [work for key, work in wanted.items() if key not in self._stored_keys[kind]]

    def compute_missing(
        self,
        kind: type[Any],
        wanted: Mapping[Key, T],
        compute: Callable[[list[T]], Iterable[Sequence[Any]]],
        advance: Callable[[int], None] = lambda _: None,
    ) -> None:
        """Compute the entries that the folder lacks, and store each group of them as it comes.

        Args:
            kind: The type of the entries, such as `Record`.
            wanted: The key of each result, and the work that gives it.
            compute: Takes the work that is lacking, if there is any, and yields groups of entries.
            advance: Advances a progress bar by a number of keys.
        """
        lacking = self.lacking(kind, wanted)
        advance(len(wanted) - len(lacking))
        if not lacking:
            return
        for entries in compute(lacking):
            hosts.from_first(partial(self.folder.append, *entries))
            of_this_kind = [entry for entry in entries if type(entry) is kind]
            keys = [key for entry in of_this_kind for key in entry.keys]
            self._stored_keys[kind].update(keys)
            advance(len(keys))

    def entry(self, kind: type[T], key: Key, compute: Callable[[], Iterable[Any]]) -> T:
        """The stored entry with this key, which is computed first if the folder lacks it.

        `compute` yields that entry last. Any that it yields before are stored too, as they come.
        """
        self.compute_missing(kind, {key: None}, lambda _: ([entry] for entry in compute()))
        stored: T = next(entry for entry in self.read(kind) if key in entry.keys)
        return stored

    def fill(self, experiment: Experiment, batch_size: int | None = None) -> None:
        """Compute and store those of the experiment's records that the folder lacks."""
        hosts.from_first(partial(require_same_items, self.folder, experiment))
        wanted: dict[Key, tuple[Cell, Item]] = {
            (cell.method.name, item.id): (cell, item)
            for cell in experiment.cells
            for item in experiment.items(cell.length)
        }
        total = len(wanted)
        lacking = self.lacking(Record, wanted)
        done = total - len(lacking)
        if done:
            logger.info("%s already holds %d of the %d records.", self.folder.path, done, total)
        # The weights are read before `begin`, so that a failure to load leaves no run.json.
        if done < total:
            self.runner.load(experiment, _by_cell(experiment, lacking), batch_size)
        hosts.from_first(partial(experiment.grader.regrade, self.folder))
        self.begin(experiment.cells, experiment.naming if self.settings["kind"] == "eval" else None)
        if done < total:
            self.score_prose(experiment, (cell.method.schedule for cell in experiment.cells))
            with status_bar() as show:
                compute = partial(self._answer_cells, experiment, batch_size, show, total)
                self.compute_missing(Record, wanted, compute)
        hosts.from_first(partial(self.folder.sort_records, list(wanted)))

    def _answer_cells(
        self,
        experiment: Experiment,
        batch_size: int | None,
        show: Callable[[float, str], None] | None,
        total: int,
        lacking: list[tuple[Cell, Item]],
    ) -> Iterator[list[Any]]:
        """Answer the `lacking` items cell by cell, reporting progress towards `total` records."""
        items_by_cell = _by_cell(experiment, lacking)
        label = Naming(**hosts.from_first(lambda: self.folder.run()["naming"])).label
        counts = {cell: len(items) for cell, items in items_by_cell.items()}
        progress = RunProgress(counts, show, label)
        done = total - len(lacking)
        for cell, items in items_by_cell.items():
            groups = self.answered(experiment, cell, items, batch_size, progress.watch(cell))
            name = label(cell.method.name)
            name += "" if cell.length is None else f", length {cell.length}"
            yield from _reporting(groups, name, len(items), done, total)
            done += len(items)

    def answered(
        self,
        experiment: Experiment,
        cell: Cell,
        items: list[Item],
        batch_size: int | None,
        stopwatch: Stopwatch | None = None,
    ) -> Iterator[list[Any]]:
        """Answer one cell's items, and yield groups of entries as the items are finished.

        A group is a timing and then its records, so that no record is stored without a timing.
        """
        runner = self.runner
        stopwatch = stopwatch or Stopwatch()
        unasked = iter(items)
        while batch_items := list(islice(unasked, _items_at_once(cell))):
            size = batch_size or runner.batch_size
            batch = Batch(experiment, runner.model, cell, size, stopwatch, runner.draft)
            for records in batch.records(batch_items):
                compile_seconds, run_seconds = stopwatch.lap()
                timing = Timing(
                    method=cell.method.name,
                    length=cell.length,
                    size=len(records),
                    compile_seconds=compile_seconds,
                    run_seconds=run_seconds,
                    tokens_a_step=stopwatch.tokens_a_step,
                    **runner.hardware,
                )
                yield [timing, *records]

    def score_prose(self, experiment: Experiment, schedules: Iterable[Schedule]) -> None:
        """Store the loss on prose of these schedules and, beside them, of the plain model."""

        def losses(lacking: list[Schedule]) -> Iterator[list[Loss]]:
            logger.info("Scoring a page of prose under %d schedules", len(lacking))
            yield loss_on_prose(self.runner.model, experiment.chat, lacking, self.read(Loss))

        wanted = by_name(Schedule.parse(loop, experiment.config) for loop in [None, *schedules])
        if len(wanted) > 1:
            self.compute_missing(Loss, wanted, losses)


def _by_cell(experiment: Experiment, work: list[tuple[Cell, Item]]) -> dict[Cell, list[Item]]:
    return {
        cell: [item for its_cell, item in work if its_cell is cell] for cell in experiment.cells
    }


def _items_at_once(cell: Cell) -> int:
    return max(1, _SEQUENCES_AT_ONCE // cell.sequences)


def _reporting(
    groups: Iterator[list[Any]], name: str, items: int, before: int, total: int
) -> Iterator[list[Any]]:
    """Pass on one cell's groups of entries, and log its progress from each group's timing.

    The cell has `items` items to answer. Of the run's `total` records, `before` are already stored.
    """
    done = reported = 0
    compiling = running = 0.0
    for entries in groups:
        yield entries
        timing: Timing = entries[0]
        done += timing.size
        running += timing.run_seconds
        compiling += timing.compile_seconds
        if done == items or done - reported >= max(items / _REPORTS, 64):
            times = f"in {running:.1f} s, after {compiling:.1f} s of compilation"
            logger.info("[%d/%d] %s: %d items %s", before + done, total, name, done, times)
            reported = done
