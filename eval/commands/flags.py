"""The flags that the experiments share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from typer import Option

from eval.methods import COT_TOKENS, DEFAULT_METHODS, METHODS, Voting
from eval.tasks.catalogue import TASKS, task_named
from eval.tasks.harness import PREFIX
from jaxloop.commands import flags
from jaxloop.commands.flags import integers
from jaxloop.defaults import ANSWER_TOKENS, FILE_ANSWER_TOKENS
from jaxloop.errors import InputError
from jaxloop.utils.files import local_path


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
MaxNewTokens = Annotated[
    int | None,
    Option(
        metavar="N",
        min=1,
        help="The token limit of a direct answer.",
        show_default=f"{FILE_ANSWER_TOKENS} on a file, and {ANSWER_TOKENS} on a built-in task",
    ),
]
ReplyPrefix = Annotated[
    str | None,
    Option(metavar="TEXT", help="The start of every direct reply, such as 'The answer is'."),
]
CotTokens = Annotated[
    int | None,
    Option(
        metavar="N",
        min=1,
        help="The token limit of a chain of thought.",
        show_default=f"{COT_TOKENS}, or what the context leaves",
    ),
]
Prompt = Annotated[
    str | None,
    _text(
        "TEXT",
        "The prompt of baseline and loop, with {input} where the item goes, or {name} for a file's "
        "column. For a line break, type a real one.",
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


Counts = Annotated[
    str | None,
    _text(
        "NAME", "How the a's are drawn: binomial, or uniform, where guessing is poor.", "binomial"
    ),
]
Separator = Annotated[str | None, _text("TEXT", "What stands between letters.", "one space")]


@dataclass(frozen=True)
class TaskOptions:
    heading: ClassVar = "The task"

    task: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help=f"One of {', '.join(TASKS)}; or {PREFIX}NAME, a task or group of "
            "lm-evaluation-harness. In eval, this and --data may be repeated.",
        ),
    ] = None
    data: Annotated[
        list[str] | None,
        Option(
            metavar="FILE", help="Or rows in Parquet, or CSV, TSV, JSON or JSONL, or their .gz."
        ),
    ] = None
    prompt_column: Annotated[
        str | None,
        _text(
            "NAME", "The file's prompts. a.b is a nested field, and a,b joins two.", "a usual name"
        ),
    ] = None
    answer_column: Annotated[str | None, _text("NAME", "Its answers.", "a usual name")] = None
    choices_column: Annotated[
        str | None,
        _text("NAME", "Its choices: one list, columns as in A,B,C,D, or none.", "a usual name"),
    ] = None
    distractors: Annotated[
        str | None,
        Option(
            metavar="NAMES", help="Its wrong choices, where the answer is the right one's text."
        ),
    ] = None
    first_index: Annotated[
        int | None,
        _text("0|1", "What answers that are indices count from.", "what the answers show"),
    ] = None
    columns: Annotated[
        str | None,
        Option(metavar="NAMES", help="For a table with no header, as in prompt,A,B,C,D,answer."),
    ] = None
    labels: Annotated[
        str | None,
        _text("NAMES", "For numbered classes, as in negative,positive.", "a Parquet file's own"),
    ] = None
    match: Annotated[
        str | None,
        _text(
            "RULE",
            "How a file's items are graded. numeric: by the number that the reply gives. math: by "
            "its expression. choice: by the one of the answers that it names. text: by its words. "
            "exact: by its first line, as written. literal: as a Python literal. "
            "letter: by the likeliest letter of the listed "
            "choices. likelihood: by the likeliest choice's own text.",
            "letter with choices, else what the answers suit",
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
    max_length: Annotated[
        int | None,
        Option(
            metavar="N", min=2, help=f"For {PREFIX}NAME: cut prompts on the left, to fit N tokens."
        ),
    ] = None
    # Those of counting, which `jaxloop count --help` describes.
    counts: Annotated[str | None, Option(hidden=True)] = None
    separator: Annotated[str | None, Option(hidden=True)] = None

    def all_chosen(self) -> list[str | Path]:
        """Each task's file, or its name."""
        for name in self.task or ():
            task_named(name)  # which refuses an unknown one
        if not self.task and not self.data:
            raise InputError(f"Give either --data FILE, or --task and one of {', '.join(TASKS)}.")
        return list(dict.fromkeys([*map(local_path, self.data or ()), *(self.task or ())]))

    def chosen(self) -> str | Path:
        first, *others = self.all_chosen()
        if others:
            raise InputError("Give either one --data or one --task. Only eval takes several.")
        return first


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
    passes: flags.Passes = None
    max_new_tokens: MaxNewTokens = None
    cot_tokens: CotTokens = None
    votes: Annotated[int, Option(metavar="N", min=1, help="The chains that a vote samples.")] = (
        Voting().chains
    )
    temperature: Annotated[
        float, Option(metavar="T", help="The temperature that it samples at.")
    ] = Voting().temperature
    raw: flags.Raw = False
    prompt: Prompt = None
    cot_prompt: Annotated[
        str | None, _text("TEXT", "The same for cot, and for its votes and loops.", "the task's")
    ] = None
    counter_prompt: Annotated[
        str | None, _text("TEXT", "The same for cot-counter.", "the task's")
    ] = None
    system: flags.System = None
    reply_prefix: ReplyPrefix = None
    stop: Stop = None


@dataclass(frozen=True)
class SplitOptions:
    heading: ClassVar = "The split and the prompts"

    heldout: Annotated[
        float, Option(metavar="SHARE", help="The share of the items that the search never sees.")
    ] = 0.5
    raw: flags.Raw = False
    prompt: Prompt = None
    max_new_tokens: MaxNewTokens = None
    system: flags.System = None
    reply_prefix: ReplyPrefix = None
    stop: Stop = None


def given(*groups: Any) -> dict[str, Any]:
    """The flags of these groups that were given, as the keywords of `eval.evaluate`."""
    values = {name: value for group in groups for name, value in vars(group).items()}
    options = {
        name: value for name, value in values.items() if value is not None and value is not False
    }
    for name in options.keys() & {"lengths", "passes"}:
        options[name] = integers(f"--{name}", options[name])
    return {name: value for name, value in options.items() if name not in ("task", "data")}
