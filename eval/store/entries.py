"""What a run folder stores: its run.json, and entries, each type in a JSONL file of its own."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Literal, NotRequired, Self, TypedDict

from eval.grading.rule import Answer, Target
from jaxloop.schedule import Schedule

TEMPERED = "the plain model at its fitted temperature"  # the name of such `Scores`
_CLAMPED = -1e4  # what the first release stored for an overflow, and for any lower score

Key = tuple[str | int, ...]  # names one result; an entry lists the results it holds in `keys`


class _Chain(TypedDict):
    reply: str
    finish: Literal["stop", "length"]
    prediction: NotRequired[Any]
    correct: NotRequired[bool]


class _PlannedCell(TypedDict):
    method: str
    length: int | None
    items: int


class _Settings(TypedDict):
    kind: str
    task: str
    match: str
    model: str
    revision: str | None
    dtype: str
    quantize: str | None
    data: NotRequired[str]
    config: NotRequired[dict[str, Any]]
    digests: NotRequired[dict[str, Any]]
    choices: NotRequired[list[str]]
    answer_lines: NotRequired[int | None]
    reply_prefix: NotRequired[str]
    fitted_on: NotRequired[dict[str, list[str]]]
    constant_by_length: NotRequired[dict[str, Any]]


class RunFile(TypedDict):
    """What the run.json of every release holds. It may have other keys too."""

    started: str
    devices: int
    device_kind: str
    mesh: str
    versions: dict[str, str]
    settings: _Settings
    planned: list[_PlannedCell]
    commands: list[str]


# What a stored record or grade may hold, where that differs from its annotation. A user's own task,
# reader or `flops_per_token` may give other types.
STORED_AS = {
    "input": str | float,
    "target": Any,
    "prediction": Any,
    "flops": float,
    "chains": list[_Chain] | None,
}


def by_name(schedules: Iterable[Schedule]) -> dict[Key, Schedule]:
    """Key each schedule by its text, as entries such as `Loss` and `Trace` are keyed."""
    return {(str(schedule),): schedule for schedule in schedules}


@dataclass(frozen=True)
class _OfASchedule:
    """An entry about one schedule, which is keyed by that schedule's text."""

    schedule: str

    @property
    def keys(self) -> list[Key]:
        return [(self.schedule,)]


@dataclass(frozen=True)
class Record:
    """One item under one method. Its cost is that of all its chains."""

    id: str | int
    method: str
    length: int | None
    input: str
    target: Target
    prompt: str  # the exact text given to the tokenizer
    reply: str
    prediction: Answer | None  # None if the reply is invalid
    new_tokens: int  # without the stop token
    finish: Literal["stop", "length"]
    steps: int  # of one pass through the model
    flops: int
    cache_bytes: int
    chains: list[dict[str, Any]] | None = None  # of a vote: each reply, prediction and finish
    correct: bool | None = None  # None until it is graded
    choices: list[str] | None = None
    scores: list[float | None] | None = None  # each choice's log-probability; None if it overflowed
    correct_norm: bool | None = None  # when each score is divided by its choice's length
    mean_passes: float | None = None  # under @halt: a token's passes through a unit that halts
    overflowed: bool = False  # the model's numbers stopped being finite, so there is no answer
    greedy: list[bool] | None = None  # for each score, whether all its tokens were the likeliest
    terminated: bool = False  # whether each choice was scored with what ends it
    item_hash: str | None = None  # as a searched schedule's file has it
    undecided: bool = False  # a comparison timed out or crashed, and was taken for a mismatch

    @property
    def keys(self) -> list[Key]:
        return [(self.method, self.id)]


@dataclass(frozen=True)
class Grade:
    """The fields of a record that grading derives. A stored one overrides the record's own."""

    id: str | int
    method: str
    reply: str  # a vote's is that of its winning chain
    finish: Literal["stop", "length"]
    prediction: Answer | None
    correct: bool
    chains: list[dict[str, Any]] | None
    correct_norm: bool | None = None
    target: Target | None = None  # an lm-eval task's follows from its metric
    undecided: bool = False

    @classmethod
    def of(cls, record: Record) -> Self:
        return cls(**{field.name: getattr(record, field.name) for field in fields(cls)})


@dataclass(frozen=True)
class Timing:
    """The work since the last timing, and the number of items that it finished."""

    method: str
    length: int | None
    size: int  # in items
    compile_seconds: float
    run_seconds: float
    devices: int
    device_kind: str
    mesh: str
    tokens_a_step: float | None = None  # of a reply, over this method and length so far


@dataclass(frozen=True)
class Loss(_OfASchedule):
    """A schedule's loss on the page of prose."""

    tokens: int
    nats: float | None  # the mean for one token; None if the model overflowed

    @property
    def value(self) -> float:
        return math.inf if self.nats is None else self.nats


@dataclass(frozen=True)
class Scores:
    """The log-probability of some items' answers, under one schedule."""

    schedule: str
    ids: list[str | int]
    scores: list[float | None]  # None where the model overflowed
    temperature: float | None = None  # if one was fitted

    @property
    def name(self) -> str:
        return self.schedule if self.temperature is None else TEMPERED

    @property
    def keys(self) -> list[Key]:
        """One key for each item. A clamped score has none, so that it is computed again."""
        scored = zip(self.ids, self.scores, strict=True)
        return [(self.name, id) for id, score in scored if score != _CLAMPED]


@dataclass(frozen=True)
class Spacing:
    """Whether answers are scored after a space, where the plain text does not say."""

    added: bool

    @property
    def keys(self) -> list[Key]:
        return [()]


@dataclass(frozen=True)
class Training(_OfASchedule):
    """A finished training. `schedule` is the name that the schedule had before it was trained."""

    scales: list[list[float]]  # empty unless they are all that it learned
    losses: list[float]  # the loss on each update's items, before that update
    seed: int = 0  # which of the schedule's trainings it is
    result: str | None = None  # the name of the trained schedule
    flops: int | None = None
    loss_unit: str = "item"  # or token
    validation: list[tuple[int, float]] | None = None  # each validated update, and its loss
    best_update: int | None = None  # whose weights were kept, if it was validated
    tokens_a_second: float | None = None  # the median over the updates
    layers: list[int] | None = None  # that a control trained

    @property
    def keys(self) -> list[Key]:
        return [(self.schedule, self.seed)]


@dataclass(frozen=True)
class Checkpoint(_OfASchedule):
    """A training that was under way, as the first releases stored it."""

    state: list[Any]  # the scales and then the optimiser's arrays; empty if Orbax holds the state
    losses: list[float]  # since the checkpoint before
    seed: int = 0


@dataclass(frozen=True)
class Slopes:
    """For each span, the slope of the mean score as a very weak move there joins a schedule."""

    schedule: str
    move: str
    items: int
    slopes: list[tuple[int, int, float]]  # each span's first layer, end and slope

    @property
    def keys(self) -> list[Key]:
        return [(self.schedule, self.move)]


@dataclass(frozen=True)
class Finalist(_OfASchedule):
    """A schedule's right answers on search items that no scales were fitted to."""

    moves: list[tuple[str, int, int]]  # each one's kind, first layer and end
    path: list[int]
    scales: list[tuple[float, float]]
    items: int
    right: int


@dataclass(frozen=True)
class Selection:
    """What a search chose, before it looked at any held-out item."""

    best: str
    control: str
    evaluated_steps: int

    @property
    def keys(self) -> list[Key]:
        return [()]


@dataclass(frozen=True)
class Trace(_OfASchedule):
    """The hidden state of a prompt's last token: first its embedding, and then after each step."""

    layers: list[int | None]
    norm: list[float | None]  # None once it has overflowed
    change: list[float | None]  # the distance from the state before
    cosine: list[float | None]  # the cosine to the state before
    drift: list[float | None]  # the change since this layer's last output
    tokens: list[list[tuple[str, float]]]  # the likeliest, with their probabilities
    # In a mixture of experts, over all the prompt's tokens and for each repeat of a layer: the
    # share of tokens whose experts differ from those of that layer's first run.
    rerouted: list[float | None] | None = None
    # For each pass of a schedule with one repeated unit: its readout's likeliest tokens, and the KL
    # divergence of that readout from the one before.
    readouts: list[list[tuple[str, float]]] | None = None
    readout_change: list[float | None] | None = None
