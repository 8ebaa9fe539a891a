"""The flags that the experiments share."""

from dataclasses import dataclass
from inspect import signature
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from typer import Option

from eval.methods import COT_TOKENS, DEFAULT_METHODS, METHODS, Voting
from eval.tasks import Task
from eval.tasks.catalogue import TASKS, task_named
from eval.tasks.data import Data
from eval.tasks.harness import PREFIX
from jaxloop.commands import flags
from jaxloop.errors import InputError, quote
from jaxloop.utils.files import local_path

if TYPE_CHECKING:
    from eval.experiment import Experiment
    from eval.search.trial import Trial
    from jaxloop.checkpoint.source import Source


def words(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


def integers(flag: str, text: str) -> list[int]:
    try:
        return [int(word) for word in words(text)]
    except ValueError:
        raise InputError(f"Bad {flag} {quote(text)}: write whole numbers, as in 2,3,4.") from None


def _text(metavar: str, text: str, default: str) -> Any:
    return Option(metavar=metavar, help=text, show_default=default)


Out = Annotated[
    str | None,
    Option(
        metavar="DIR",
        help="The run folder. A run in it is carried on; no record is ever overwritten.",
        show_default="under runs/, named from the model and settings",
        callback=flags.checked(local_path),
    ),
]
CotTokens = Annotated[
    int | None,
    Option(
        metavar="N",
        min=1,
        help="The token budget of a chain of thought.",
        show_default=f"{COT_TOKENS}, or what the context leaves",
    ),
]
Prompt = Annotated[
    str | None,
    _text(
        "TEXT",
        "The prompt of baseline and loop, with {input} where the item goes. For a line break, "
        "type a real one.",
        "the task's",
    ),
]
MaxExtra = Annotated[
    int | None, Option(metavar="N", min=1, help="The most steps beyond the plain model's.")
]
Stop = Annotated[
    list[str] | None, Option(metavar="TEXT", help="Ends a reply. The flag may be repeated.")
]


@dataclass(frozen=True)
class ItemOptions:
    heading: ClassVar = "The task"

    lengths: Annotated[
        str | None, _text("N,N", "The sizes of generated items.", "the task's own")
    ] = None
    samples: Annotated[
        int | None, _text("N", "Items of each length, or a file's first rows.", "100, or all rows")
    ] = None
    seed: Annotated[int, Option(metavar="N", help="The seed for all that is drawn.")] = 0
    counts: Annotated[
        str | None,
        _text("NAME", "For counting: binomial, or uniform, where guessing is poor.", "binomial"),
    ] = None

    def given(self) -> dict[str, Any]:
        lengths = None if self.lengths is None else integers("--lengths", self.lengths)
        return vars(self) | {"lengths": lengths}


Separator = Annotated[
    str | None, _text("TEXT", "For counting: what stands between letters.", "one space")
]


@dataclass(frozen=True)
class TaskOptions:
    heading: ClassVar = "The task"

    task: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help=f"One of {', '.join(TASKS)}; or {PREFIX}NAME, a task or group of "
            "lm-evaluation-harness.",
        ),
    ] = None
    data: Annotated[
        str | None, Option(metavar="FILE", help="Or rows in CSV, TSV, JSON, JSONL or Parquet.")
    ] = None
    prompt_column: Annotated[
        str | None, _text("NAME", "The file's prompts; a.b is a nested field.", "a usual name")
    ] = None
    answer_column: Annotated[str | None, _text("NAME", "Its answers.", "a usual name")] = None
    choices_column: Annotated[
        str | None,
        _text("NAME", "Its choices: one list, or columns as in A,B,C,D.", "a usual name"),
    ] = None
    columns: Annotated[
        str | None,
        Option(metavar="NAMES", help="For a table with no header, as in prompt,A,B,C,D,answer."),
    ] = None
    match: Annotated[
        str | None,
        _text(
            "RULE",
            "How a file's items are answered. exact: the reply's first line. numeric: the number "
            "that it gives. choice: the one of the answers that it names. letter: the likeliest "
            "letter of the listed choices. likelihood: the likeliest choice's own text.",
            "letter with choices, else exact or what a benchmark's answers suit",
        ),
    ] = None
    shots: Annotated[
        int | None,
        Option(metavar="N", help="Worked examples before every item: a file's first N rows."),
    ] = None
    shots_from: Annotated[
        str | None, _text("FILE", "The file of the shots.", "--data, whose items then skip them")
    ] = None
    include_path: Annotated[
        str | None, Option(metavar="DIR", help=f"For {PREFIX}NAME: a folder of your own tasks.")
    ] = None
    apply_chat_template: Annotated[
        bool,
        Option("--apply-chat-template", help=f"For {PREFIX}NAME, which is plain text without it."),
    ] = False
    separator: Separator = None

    def make(self, item_options: ItemOptions) -> Task:
        """A flag that the task has no use for is refused, and not passed over."""
        if (self.task is None) == (self.data is None):
            raise InputError(f"Give either --data FILE, or --task and one of {', '.join(TASKS)}.")
        kind = Data if self.task is None else task_named(self.task)
        flags, takes = (
            vars(self) | item_options.given() | {"task": None},
            signature(kind).parameters,
        )
        given = {flag: v for flag, v in flags.items() if v is not None and v is not False}
        for flag in given.keys() - {*takes, "seed"}:
            name = "a file" if self.task is None else self.task.lower()
            raise InputError(f"--{flag.replace('_', '-')} does not apply to {name}.")
        return kind(**{flag: value for flag, value in given.items() if flag in takes})


@dataclass(frozen=True)
class MethodOptions:
    heading: ClassVar = "Methods and prompts"

    methods: Annotated[
        str | None,
        _text(
            "NAMES",
            f"Some of {', '.join(METHODS)}, separated by commas.",
            ",".join(DEFAULT_METHODS),
        ),
    ] = None
    loops: flags.Loops = None
    max_new_tokens: flags.MaxNewTokens = None
    cot_tokens: CotTokens = None
    votes: Annotated[int, Option(metavar="N", min=1, help="The chains that cot-vote samples.")] = (
        Voting().chains
    )
    temperature: Annotated[
        float, Option(metavar="T", help="The temperature that it samples at.")
    ] = Voting().temperature
    raw: flags.Raw = False
    prompt: Prompt = None
    cot_prompt: Annotated[
        str | None, _text("TEXT", "The same for cot, cot-vote and cot-loop.", "the task's")
    ] = None
    counter_prompt: Annotated[
        str | None, _text("TEXT", "The same for cot-counter.", "the task's")
    ] = None
    stop: Stop = None

    def prepare(self, task: Task, source: "Source", seed: int) -> "Experiment":
        from eval.experiment import Experiment

        given = vars(self).copy()
        given |= {"loops": self.loops or (), "stop": self.stop or ()}
        given |= {"methods": None if self.methods is None else words(self.methods)}
        voting = Voting(given.pop("votes"), given.pop("temperature"), seed)
        return Experiment.prepare(task, source, voting=voting, **given)


@dataclass(frozen=True)
class SplitOptions:
    heading: ClassVar = "The split and the prompts"

    heldout: Annotated[
        float, Option(metavar="SHARE", help="The share of the items that the search never sees.")
    ] = 0.5
    raw: flags.Raw = False
    prompt: Prompt = None
    max_new_tokens: flags.MaxNewTokens = None
    stop: Stop = None

    def prepare(self, task: Task, source: "Source", seed: int) -> "Trial":
        from eval.search.trial import Trial

        given: dict[str, Any] = vars(self) | {"stop": self.stop or ()}
        return Trial.prepare(task, source, seed=seed, **given)
