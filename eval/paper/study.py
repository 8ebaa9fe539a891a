"""Runs the paper's parts into one folder, in which a cell that several need is computed once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from eval.execution.run import Out, Runner
from eval.experiment import Experiment
from eval.grades import regrade_without_task
from eval.methods import BASELINE, Cell
from eval.models import AnyModel, ModelSource
from eval.paper.dry_run import LeastTime
from eval.paper.grid import PARTS, Grid, Size
from eval.prose import prose_ids
from eval.report import Report
from eval.runner import finish
from eval.store.folder import LATENCY, RECALL
from eval.tasks.counting import Counting
from eval.tasks.recall import Recall
from jaxloop.devices import hosts
from jaxloop.errors import InputError, require_list
from jaxloop.model import cost, parameters
from jaxloop.schedule import Schedule
from jaxloop.utils.options import require_choice


class PartCost(NamedTuple):
    """What a part costs if every reply reaches its token limit."""

    replies: int
    new_tokens: int
    flops: int
    least_seconds: float = 0  # on a device, if one is named


@dataclass(frozen=True)
class Study:
    counting: Experiment  # with the cells of every part
    latency: Experiment
    recall: Experiment
    parts: dict[str, list[int]]  # the lengths of each part that will run

    @classmethod
    def prepare(
        cls,
        model: AnyModel,
        size: Size = Size(),  # noqa: B008 (a tuple)
        *,
        parts: Sequence[str] = PARTS,
        seed: int = 0,
        counts: str = "binomial",
        revision: str | None = None,
        max_new_tokens: int | None = None,
        tokenizer: Any = None,
    ) -> Study:
        """Check the paper's experiments against a model, without reading weights.

        Args:
            model: A hub id, a folder or a `jaxloop.Model`.
            size: The lengths, samples and token limit; by default the paper's.
            parts: Which of the paper's tables and figures to run.
            seed: The seed of the strings.
            counts: binomial, or uniform, where guessing is poor.
            revision: A branch, tag or commit of a hub id.
            max_new_tokens: The token limit of a direct answer.
            tokenizer: A transformers tokenizer, in place of the checkpoint's.

        Returns:
            The study, with its `costs` and `run`.

        Example:
            >>> size = Size(lengths=[8], curve_lengths=[8], samples=2, cot_tokens=4)
            >>> Study.prepare(model, size, parts=["main"]).costs()["main"].replies
            6
        """
        wanted = [require_choice("part", part, PARTS) for part in require_list("parts", parts)]
        if not wanted:
            raise InputError(f"Give at least one part of {', '.join(PARTS)}.")
        task = Counting([*size.lengths, *size.curve_lengths], size.samples, seed, counts=counts)
        source = ModelSource.of(model, revision, tokenizer)
        source.config.stack.require_free_spans("The paper's study")
        grid = Grid(source.config.num_layers)
        shared: dict[str, Any] = {"model": source, "max_new_tokens": max_new_tokens}
        loops = [loop for part in PARTS for loop in grid.loops(part)]
        counting = Experiment.prepare(task, loops=loops, cot_tokens=size.cot_tokens, **shared)
        few = replace(task, lengths=size.lengths, samples=min(size.timed, size.samples))
        shared["loops"] = [grid.main]
        return cls(
            counting,
            Experiment.prepare(few, cot_tokens=size.cot_tokens, **shared),
            Experiment.prepare(Recall(seed=seed), methods=[BASELINE, "loop"], **shared),
            {part: size.lengths_of(part) for part in PARTS if part in wanted},
        )

    def costs(self, device: str | None = None, **running: Any) -> dict[str, PartCost]:
        """The cost of each part. A cell that several parts need counts for the first.

        With a `device`, such as `h100`, it has the least time that the replies could take there.
        `running` is then `batch_size`, `dtype`, `mesh`, `quantize` or `layout`, as in `run`.
        """
        config = self.counting.config
        least = None if device is None else LeastTime(config, device, **running)
        flops = cost.Cost(parameters.abstract_model(config)).flops
        prose_tokens = len(prose_ids(self.counting.chat, config))
        costs = {}
        seen: set[Cell] = set()
        scored: set[Schedule] = set()  # each schedule reads the page of prose once
        for part in self.parts:
            cells = [cell for cell in self._counting_for([part]).cells if cell not in seen]
            seen.update(cells)
            seconds = least.of_cells(self.counting, cells) if least else 0
            if part in self._own_runs:
                _, own, batch = self._own_runs[part]
                cells += own.cells
                seconds += least.of_cells(own, own.cells, batch) if least else 0
            answering = sum(
                cell.items * flops(cell.method.schedule, cell.prompt_tokens, cell.token_limit)
                for cell in cells
            )
            unscored = {cell.method.schedule for cell in cells} - scored
            reading = sum(flops(schedule, prose_tokens, 1) for schedule in unscored)
            scored.update(unscored)
            costs[part] = PartCost(
                sum(cell.items for cell in cells),
                sum(cell.items * cell.token_limit for cell in cells),
                answering + reading,
                seconds,
            )
        return costs

    def run(
        self,
        out: Out = None,
        *,
        batch_size: int | None = None,
        draft: int | None = None,
        **placing: Any,
    ) -> Report:
        """Run its parts into one folder.

        Args:
            out: This and the other arguments are those of `eval.runner.run`.

        Returns:
            One report of every part in the folder, beside the paper's figures.
        """
        asked = self._counting_for(list(self.parts))
        runner = Runner(asked, batch_size, placing, draft)
        with runner.opened(self.counting, out, "paper", parts=self.parts) as run:
            run.fill(asked)
            if "failures" in self.parts:
                run.score_prose(self.counting, self._grid.loops("failures"))
            for part, (name, experiment, batch) in self._own_runs.items():
                if part in self.parts:
                    with runner.opened(experiment, run.folder.path / name) as within:
                        within.fill(experiment, batch)
            hosts.from_first(partial(regrade_without_task, run.folder))  # the other parts too
            return finish(run)

    @property
    def _own_runs(self) -> dict[str, tuple[str, Experiment, int | None]]:
        """The parts that have a run of their own: its folder, experiment and batch size."""
        return {"time": (LATENCY, self.latency, 1), "recall": (RECALL, self.recall, None)}

    @property
    def _grid(self) -> Grid:
        return Grid(self.counting.config.num_layers)

    def _counting_for(self, parts: Sequence[str]) -> Experiment:
        return self.counting.only(
            (method, length)
            for part in parts
            for method in self._grid.methods(part)
            for length in self.parts[part]
        )
