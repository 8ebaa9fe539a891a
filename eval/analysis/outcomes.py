"""Records -> how each method fared on each item, with the constant guess as one more method."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from statistics import median
from typing import NamedTuple

from eval.analysis.votes import Votes, votes_of
from eval.grading import BY_HARNESS, rule_of
from eval.grading.rule import accepted
from eval.methods import CONSTANT, is_variant, is_vote
from eval.store.entries import Record
from eval.store.settings import Settings
from eval.tasks import by_letter, item_hash
from eval.tasks.generated import Dice

_FEWEST_TO_GUESS = 5  # an answer that is right less often may be the commonest by chance
_ONE_SCALE = 100  # the largest answer over the smallest


class Outcome(NamedTuple):
    """How one method fared on one item."""

    question: int  # equal for two items with the same input, choices and target
    answer: str | float | None  # this and `truth` as the matching rule compares them
    truth: str | float
    correct: bool
    chains: int = 0
    cut_off: int = 0
    new_tokens: int = 0
    steps: int = 0
    flops: int = 0
    cache_bytes: int = 0
    median: float | None = None  # the median of the truths; set only for the constant guess
    correct_norm: bool | None = None
    mean_passes: float | None = None
    overflowed: bool = False
    votes: Votes | None = None
    undecided: bool = False

    @property
    def valid(self) -> bool:
        return self.answer is not None

    @property
    def miss(self) -> float | None:
        """The answer minus the truth, if both are numbers."""
        if isinstance(self.answer, float) and isinstance(self.truth, float):
            return self.answer - self.truth
        return None

    @property
    def error(self) -> float | None:
        """The absolute error. For a constant guess it is the median's, which minimises the mean."""
        miss = self.miss if self.median is None else self.median - float(self.truth)
        return None if miss is None else abs(miss)


Items = dict[str | int, Outcome]  # by the item's id
Outcomes = dict[int | None, dict[str, Items]]  # by length, and then by method in the order they ran


def unseen(records: Iterable[Record], settings: Settings) -> tuple[list[Record], Counter[str]]:
    """The records of items that their loop was not fitted or chosen on, and a count of the rest.

    An item that every loop has seen is left out for all methods, so that their figures compare.
    """
    records = list(records)
    seen = {method: set(hashes) for method, hashes in settings.get("fitted_on", {}).items()}
    if not seen:
        return records, Counter()
    loops = {record.method for record in records if is_variant(record.method)} | seen.keys()
    seen_by_all = set.intersection(*(seen.get(loop, set()) for loop in loops))
    kept = []
    left_out = Counter[str]()
    for record in records:
        digest = record.item_hash or item_hash(record.input, record.choices or ())
        if digest in seen.get(record.method, seen_by_all):
            left_out[record.method] += 1
        else:
            kept.append(record)
    return kept, left_out


def outcomes_of(records: Iterable[Record], settings: Settings) -> Outcomes:
    """The outcome of each record, and of the constant guess on each item."""
    rule = rule_of(settings["match"])
    key = rule.key
    by_length: defaultdict[int | None, dict[str, Items]] = defaultdict(dict)
    by_text = settings["match"] in ("likelihood", BY_HARNESS)
    choices = {}  # if choices are scored by their texts: each item's texts, by letter
    rights: dict[str | int, list[str | float]] = {}  # each item's right answers
    for record in records:
        if by_text and record.choices:
            choices[record.id] = {
                key(name): text for name, text in by_letter(record.choices).items()
            }
        finishes = (
            [chain["finish"] for chain in record.chains] if record.chains else [record.finish]
        )
        answer = None if record.prediction is None else key(record.prediction)
        rights[record.id] = list(map(key, accepted(record.target)))
        truth = (
            answer if answer is not None and answer in rights[record.id] else rights[record.id][0]
        )
        # The right answers are hashed as text, because the numbers -1 and -2 hash alike.
        question = hash((record.input, str(rights[record.id]), *(record.choices or ())))
        by_length[record.length].setdefault(record.method, {})[record.id] = Outcome(
            question=question,
            answer=answer,
            truth=truth,
            correct=bool(record.correct),
            chains=0 if record.scores else len(finishes),
            cut_off=finishes.count("length"),
            new_tokens=record.new_tokens,
            steps=record.steps,
            flops=record.flops,
            cache_bytes=record.cache_bytes,
            correct_norm=record.correct_norm,
            mean_passes=record.mean_passes,
            overflowed=record.overflowed,
            undecided=record.undecided,
            votes=votes_of(record, rule) if record.chains and is_vote(record.method) else None,
        )
    for length, methods in by_length.items():
        items: Items = {}
        for outcomes in methods.values():
            items |= outcomes
        given = settings.get("constant_by_length", {}).get(str(length))
        truths = sorted(rights[id][0] for id in items)
        are_numbers = isinstance(truths[0], float)
        middle = median(map(float, truths)) if given is None and are_numbers else None
        with_choices = {id: outcome for id, outcome in items.items() if id in choices}
        guesses = _commonest(items, rights) if given is None else dict.fromkeys(items, key(given))
        guesses |= _guesses_by_text(with_choices, choices)
        methods[CONSTANT] = {
            id: Outcome(
                question=outcome.question,
                answer=guesses[id],
                truth=rights[id][0],
                correct=guesses[id] in rights[id],
                median=middle,
            )
            for id, outcome in items.items()
        }
    lengths = sorted(by_length, key=lambda length: length or 0)
    return {length: by_length[length] for length in lengths}


def _commonest(
    items: Items, rights: Mapping[str | int, list[str | float]]
) -> dict[str | int, str | float | None]:
    """A guess for each item: the commonest right answer or, if that is rare, the other items'.

    Of three different answers, the commonest would be right once only because it was picked there.
    """
    counts = Counter(sorted(rights[id][0] for id in distinct(items)))
    (first, most), *others = counts.most_common(2)
    second, next_most = others[0] if others else (None, 0)
    # Without one of its own items, does it still lead? A tie goes to the first in text order.
    wins_anyway = most - 1 > next_most or (most - 1 == next_most > 0 and str(first) < str(second))
    are_classes = min(counts.values()) > 1  # among which the other items' guess can be always wrong
    if most >= _FEWEST_TO_GUESS or wins_anyway or are_classes:
        return dict.fromkeys(items, first)
    return {id: second if first in rights[id] else first for id in items}


def _guesses_by_text(
    items: Items, choices: Mapping[str | int, Mapping[str | float, str]]
) -> dict[str | int, str | float]:
    """A guess for each item: the commonest right text if it is offered, or else a random choice.

    Where only the choices' texts are scored, their order tells a model nothing, and many data sets
    put the right one first.
    """
    right = Counter(choices[id].get(outcome.truth) for id, outcome in distinct(items).items())
    commonest = [text for text, count in right.most_common(1) if count >= _FEWEST_TO_GUESS]
    guesses = {}
    for id in items:
        offered = [letter for letter, text in choices[id].items() if text in commonest]
        guesses[id] = Dice(f"guess/{id}").shuffled(offered or choices[id])[0]
    return guesses


def has_one_scale(outcomes: Outcomes) -> bool:
    """Whether a mean error says anything: the answers at a length are of about one size.

    In a file such as GSM8K it would be the error on the few largest answers.
    """
    items = (outcome for items in outcomes.get(None, {}).values() for outcome in items.values())
    sizes = [max(1, abs(outcome.truth)) for outcome in items if isinstance(outcome.truth, float)]
    return not sizes or max(sizes) <= _ONE_SCALE * min(sizes)


def distinct(items: Items) -> Items:
    """The items without repeats. Of several that ask the same question, the last is kept."""
    by_question = {outcome.question: (id, outcome) for id, outcome in items.items()}
    return dict(by_question.values())


def pooled(outcomes: Outcomes) -> dict[str, Items]:
    """Each method's items of all lengths together, with the constant guess last."""
    together: defaultdict[str, Items] = defaultdict(dict)
    for methods in outcomes.values():
        for method, items in methods.items():
            together[method] |= items
    return dict(sorted(together.items(), key=lambda pair: pair[0] == CONSTANT))
