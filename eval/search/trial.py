"""What a search, a sweep and a tuning share: a task's items, split in two."""

from __future__ import annotations

import hashlib
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

from scipy.cluster.hierarchy import DisjointSet

from eval.experiment import Experiment
from eval.grading import BY_PROBABILITY
from eval.methods import BASELINE, Style
from eval.models import AnyModel, ModelSource, OnDisk, Placing
from eval.search.scores import Id
from eval.tasks import Item, Task, identity
from eval.tasks.generated import Dice
from eval.tasks.prompter import Pair
from jaxloop.errors import InputError, quote, require_integer
from jaxloop.schedule import Schedule
from jaxloop.utils.options import require_choice

logger = logging.getLogger(__name__)

ANSWER, SOLUTION = "answer", "solution"  # what a tuning may train on
_FEWEST_TO_CONFIRM = 6  # the sign test's p is at least 2 / 2**n


@dataclass(frozen=True)
class Trial:
    """A task, split for a search. Items that ask the same thing stay on one side of the split."""

    experiment: Experiment  # the baseline, on the held-out items
    texts: Mapping[Id, Pair]  # each prompt and its answer
    search: list[Id]  # in a random order
    heldout: list[list[Id]]  # grouped by prompt
    seed: int
    wrong: dict[Id, list[Pair]]  # the other choices, of items that are scored by choice
    spaced: dict[Id, Pair] = field(default_factory=dict)  # `texts` with a space before the answer
    # The pairs that are trained with an item: the earlier replies of its conversation.
    earlier: dict[Id, list[Pair]] = field(default_factory=dict)
    # The hashes of what is trained with an item, beside those that its task gives.
    identities: dict[Id, list[str]] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)  # any more that a run must store

    @classmethod
    def prepare(
        cls,
        task: Task,
        model: AnyModel,
        *,
        heldout: float = 0.5,
        seed: int = 0,
        train_on: str = ANSWER,
        context: int | None = None,
        **options: Any,
    ) -> Trial:
        """Split a task's items into those that a search may see and those held out.

        Args:
            task: An instance of `eval.tasks.Task`.
            model: A hub id, a folder or a `jaxloop.Model`.
            heldout: The share of the distinct prompts to hold out.
            seed: The seed of the split, and of the order of the search items.
            train_on: For `tune`. With `solution`, it trains on the worked solutions, and every
                reply is a chain of thought.
            context: For `tune`: cut what it trains on to so many tokens an item.
            **options: `revision`, `raw`, `prompt`, `system`, `reply_prefix`, `stop`,
                `max_new_tokens` and `tokenizer`, as in `Experiment.prepare`.

        Returns:
            The trial, for `search`, `sweep` or `tune`.

        Example:
            >>> from eval.tasks.addition import Addition
            >>> len(Trial.prepare(Addition([1], samples=16), model, heldout=0.75).search)
            4
        """
        require_share(heldout)
        seed = require_integer("seed", seed, least=0)
        on_solutions = require_choice("thing to train on", train_on, (ANSWER, SOLUTION)) == SOLUTION
        stored: dict[str, Any] = {"train_on": SOLUTION} if on_solutions else {}
        if context is not None:
            stored["context"] = require_integer("context", context, least=2)
        if on_solutions:
            model = ModelSource.of(
                model, options.pop("revision", None), options.pop("tokenizer", None)
            )
            options = _for_solutions(task, model, options)
        whole = Experiment.prepare(task, model, methods=[BASELINE], **options)
        whole = replace(whole, grader=replace(whole.grader, always_reasons=on_solutions))
        task = whole.task
        texts: dict[Id, Pair] = {}
        wrong: dict[Id, list[Pair]] = {}
        spaced: dict[Id, Pair] = {}
        items = [item for length in task.lengths for item in task.items(length)]
        for item in items:
            if on_solutions:
                item = item._replace(target=task.solution_of(item) or item.target)
            texts[item.id], *others = whole.prompter.search_pairs(item, len(task.choices_of(item)))
            prompt, answer = texts[item.id]
            whole.config.check_context(len(prompt), len(answer) - 1)  # the last is never fed in
            if others:
                wrong[item.id] = others
            with_space = whole.prompter.spaced_pair(item)
            if with_space and with_space != texts[item.id]:
                spaced[item.id] = with_space
        tests = {item.id for item in items if task.is_for_testing(item)}
        search, kept = split(_groups(task, items), heldout, seed, tests)
        if context is not None:
            search = _within(context, search, texts)
        unseen = replace(whole, among=frozenset(id for group in kept for id in group))
        experiment = unseen.of([whole.cells[0].method])
        return cls(experiment, texts, search, kept, seed, wrong, spaced, options=stored)

    @property
    def settings(self) -> dict[str, Any]:
        """The plainest come first, as a refusal to resume names the first setting that differs."""
        digest = hashlib.sha256(b"{")  # of the texts as a dict is printed, without holding that
        for index, (id, pair) in enumerate(self.texts.items()):
            digest.update(f"{', ' if index else ''}{id!r}: {pair}".encode())
        digest.update(f"}}{self.wrong or ''}{self.earlier or ''}".encode())
        settings = self.options | {"items": len(self.texts), "split_seed": self.seed}
        settings |= {"heldout_prompts": len(self.heldout), "texts": digest.hexdigest()[:16]}
        return settings | {"search_ids": self.search, "heldout_ids": self.heldout}

    @property
    def plain(self) -> Schedule:
        return Schedule.parse(None, self.experiment.config)

    def hashes(self, ids: Collection[Id]) -> frozenset[str]:
        """The hashes of these items, by which any later run can recognise them."""
        more = (hash for id in ids for hash in self.identities.get(id, ()))
        return self.experiment.task.identities(self.items(ids)).union(more)

    def ended(self) -> dict[Id, Pair]:
        """The search items' `texts`, with each reply's end as weights are trained on it."""
        if not self.experiment.cells:  # plain text, which has no replies
            return {}
        prompter = self.experiment.prompter
        return {
            item.id: prompter.ended(item, self.texts[item.id]) for item in self.items(self.search)
        }

    def digest_of_ends(self) -> str | None:
        """A hash of `ended`, unless that is what is scored."""
        changed = {id: pair for id, pair in self.ended().items() if pair != self.texts[id]}
        return hashlib.sha256(repr(changed).encode()).hexdigest()[:16] if changed else None

    def items(self, ids: Iterable[Id]) -> list[Item]:
        task = self.experiment.task
        wanted = set(ids)
        return [item for length in task.lengths for item in task.items(length) if item.id in wanted]

    def testing(self, schedule: Schedule) -> Trial:
        """This trial without the held-out items that the schedule was fitted or chosen on."""
        if schedule.fitted_on is None:
            return self
        task = self.experiment.task
        seen = schedule.fitted_on.items
        items = (item for length in task.lengths for item in self.experiment.items(length))
        known = {item.id for item in items if task.is_among(item, seen)}
        heldout = [group for group in self.heldout if known.isdisjoint(group)]
        unseen = frozenset(id for group in heldout for id in group)
        if not heldout:
            raise InputError(f"{schedule} was fitted or chosen on all of the held-out items.")
        if lost := len(self.heldout) - len(heldout):
            logger.warning("%d held-out items are left out: the loop was chosen on them.", lost)
        experiment = replace(self.experiment, among=unseen).of([self.experiment.cells[0].method])
        return replace(self, experiment=experiment, heldout=heldout)

    def pairs(self, ids: Sequence[Id]) -> tuple[list[list[int]], list[list[int]]]:
        """The prompts and the answers of these items. Each right one leads its wrong choices."""
        pairs = [pair for id in ids for pair in (self.texts[id], *self.wrong.get(id, ()))]
        return [prompt for prompt, _ in pairs], [answer for _, answer in pairs]

    def rows(self, ids: Sequence[Id]) -> list[range]:
        """For each of these items, the indices of its choices in `pairs(ids)`."""
        ends = accumulate((1 + len(self.wrong.get(id, ())) for id in ids), initial=0)
        return [range(*bounds) for bounds in pairwise(ends)]

    def for_gradients(self, placing: Placing) -> Placing:
        """The placing for a run that takes gradients, whose layout is stacked by default.

        The backward pass through separate layers would copy them.
        """
        if not isinstance(self.experiment.source, OnDisk) or self.experiment.config.hybrid:
            return placing
        return {**placing, "layout": placing.get("layout") or "stacked"}


def require_share(heldout: float) -> None:
    if not 0 < heldout < 1:
        raise InputError(f"The held-out share must be between 0 and 1, not {quote(heldout)}.")


def split(
    groups: Sequence[list[Id]], share: float, seed: int, tests: Collection[Id] = ()
) -> tuple[list[Id], list[list[Id]]]:
    """The search items in a random order, and the held-out groups: a share, or else the `tests`."""
    if tests:
        kept = [of_tests for group in groups if (of_tests := [id for id in group if id in tests])]
        rest = [group for group in groups if not any(id in tests for id in group)]
        if repeats := sum(map(len, groups)) - len(tests) - sum(map(len, rest)):
            logger.warning("%d rows are also in the test file, and are not trained on.", repeats)
        if not rest:
            raise InputError("Every row is also in the test file, so none is left to train on.")
    else:
        if len(groups) < 2:
            raise InputError("There is only one distinct prompt, so none can be held out.")
        drawn = Dice(f"split/{seed}").shuffled(groups)
        cut = min(max(1, round(share * len(drawn))), len(drawn) - 1)
        kept, rest = drawn[:cut], drawn[cut:]
    if len(kept) < _FEWEST_TO_CONFIRM:
        logger.warning(
            "Only %d prompts are held out, which is too few to confirm a gain.", len(kept)
        )
    return Dice(f"order/{seed}").shuffled(id for group in rest for id in group), kept


def _within(context: int, ids: list[Id], texts: Mapping[Id, Pair]) -> list[Id]:
    """The items whose prompts leave some of the context for an answer."""
    kept = [id for id in ids if len(texts[id][0]) <= context]
    if not kept:
        raise InputError(f"No item has a prompt within --context {context}.")
    if lost := len(ids) - len(kept):
        logger.warning("%d items have prompts past --context, and are not trained on.", lost)
    return kept


def _for_solutions(task: Task, source: ModelSource, options: dict[str, Any]) -> dict[str, Any]:
    """The options, with a chain of thought's prompt and token limit unless others are given."""
    items = (item for length in task.lengths for item in task.items(length))
    solutions = list(filter(None, map(task.solution_of, items)))
    if not solutions:
        raise InputError(
            "--train-on solution needs a file with worked solutions: in its answers, as GSM8K has "
            "them, or in a column named solution, rationale, explanation or reasoning."
        )
    if task.match in BY_PROBABILITY:
        raise InputError("A chain of thought is written, and not scored. Give --match choice.")
    if task.worked_examples() or options.get("reply_prefix"):
        raise InputError("--shots and --reply-prefix lead to a bare answer, and not to a solution.")
    longest = len(source.tokenizer.encode(max(solutions, key=len), verbose=False))
    usual: dict[str, Any] = {"max_new_tokens": min(2 * longest, source.config.context_length // 2)}
    if not options.get("raw"):
        usual["prompt"] = task.template(Style.REASON)
    return usual | {name: value for name, value in options.items() if value is not None}


def require_no_contrast(*schedules: Schedule) -> None:
    if any(schedule.contrasted for schedule in schedules):
        raise InputError(
            "@contrast can help with no loop, and this command has no control for that. Leave it "
            "out here, and then test it with jaxloop eval, which runs its controls."
        )


def _groups(task: Task, items: Sequence[Item]) -> list[list[Id]]:
    """The items' ids, in groups that are shown alike or that share a subject or an identity."""
    alike = DisjointSet(item.id for item in items)
    first: dict[object, Id] = {}
    for item in items:
        subject, choices = task.subject_of(item), task.choices_of(item)
        shown = subject, *sorted(choices)
        for key in (shown, identity(subject, choices, item.target), *task.identities([item])):
            alike.merge(first.setdefault(key, item.id), item.id)
    groups = defaultdict(list)
    for item in items:
        groups[alike[item.id]].append(item.id)
    return list(groups.values())
