"""The flags that several commands take. Each has one meaning in all of them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, ClassVar

from typer import Option

from jaxloop.commands.cluster import Together, cluster
from jaxloop.defaults import ANSWER_TOKENS, SMALL_MODEL
from jaxloop.devices.published import DEVICES, published
from jaxloop.errors import InputError, quote
from jaxloop.model.config import Config
from jaxloop.schedule import Schedule, at_passes, distinct_schedules
from jaxloop.schedule.learned import RANK
from jaxloop.schedule.stack import DEFAULT_LOOP
from jaxloop.utils.options import DTYPES, LAYOUTS, check_quantize, parse_mesh, require_choice

if TYPE_CHECKING:
    from jaxloop.checkpoint.source import Source

SCHEDULES_HELP = """Schedules, with their paths on 8 layers. Spans are 0-based and half-open, a
bound may be a percentage of the depth, and xR is the total number of passes.

    none                     the plain model     0 1 2 3 4 5 6 7
    layer:2:4x3              each layer          0 1 2 2 2 3 3 3 4 5 6 7
    layer:2:7:2x2            every second layer  0 1 2 2 3 4 4 5 6 6 7
    block:2:5x2              one block           0 1 2 3 4 2 3 4 5 6 7
    block:1:6/2x2            blocks of 2         0 1 2 1 2 3 4 3 4 5 5 6 7
    model:x2                 the whole model     0 ... 7 0 ... 7
    layer:1:2x2+block:4:6x2  several spans       0 1 1 2 3 4 5 4 5 6 7
    path:0:3,5,5,4:8         any order           0 1 2 5 5 4 5 6 7
    own:x8                   the loop of a model that loops by design
    block:2:5x4@step=1/4     damped; also @step=1/r, @anchor and @scale
    block:2:5x4@on=prompt    only the prompt loops; also @cache, @halt, @route
    schedule.json            a file from search, sweep or tune
"""


def words(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


def integers(flag: str, text: str) -> list[int]:
    try:
        return [int(word) for word in words(text)]
    except ValueError:
        raise InputError(f"Bad {flag} {quote(text)}: write whole numbers, as in 2,3,4.") from None


def checked(check: Callable[[str], object]) -> Callable[[str | None], str | None]:
    """A flag's callback, which refuses a bad value before the command imports anything."""

    def callback(value: str | None) -> str | None:
        if value is not None:
            check(value)
        return value

    return callback


check_dtype = checked(partial(require_choice, "dtype", choices=DTYPES))

ModelFlag = Annotated[
    str | None,
    Option(
        "--model",
        metavar="SOURCE",
        help="A hub id, a Hugging Face folder, a converted folder or a LoRA adapter.",
        show_default=SMALL_MODEL,
    ),
]
Revision = Annotated[
    str | None, Option(metavar="REF", help="A branch, tag or commit of the hub id.")
]
Adapter = Annotated[
    str | None,
    Option(
        metavar="SOURCE",
        help="A PEFT LoRA adapter, to merge into the model. With none, --model loads without the "
        "adapter that lies beside its weights.",
    ),
]
Dtype = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="float32 or bfloat16.",
        show_default="float32 on a CPU, otherwise bfloat16",
        callback=check_dtype,
    ),
]
MeshFlag = Annotated[
    str | None,
    Option(
        "--mesh",
        metavar="SIZES",
        help="Devices on each axis, as in data=2,model=4.",
        show_default="the least tensor parallelism that fits",
        callback=checked(parse_mesh),
    ),
]
Quantize = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Round the weights to int8 or int4, for about 50% or 30% of bfloat16's memory.",
        callback=checked(check_quantize),
    ),
]
Layout = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="How the layers' weights lie in memory: stacked or separate.",
        show_default="separate on a GPU, and with experts, linear attention or 4 bits on a CPU",
        callback=checked(partial(require_choice, "layout", choices=LAYOUTS)),
    ),
]
Loops = Annotated[
    list[str] | None,
    Option(
        "--loop",
        metavar="SCHEDULE",
        help="A schedule (see below). Repeat the flag to compare several.",
        show_default=DEFAULT_LOOP,
    ),
]
Passes = Annotated[
    str | None,
    Option(
        metavar="N,N",
        help="Run each --loop with its spans at each of these numbers of passes.",
        callback=checked(partial(integers, "--passes")),
    ),
]
Rank = Annotated[
    int | None,
    Option(metavar="N", min=1, max=1024, help="Of a LoRA or a map.", show_default=str(RANK)),
]
MaxNewTokens = Annotated[
    int | None,
    Option(
        metavar="N",
        min=1,
        help="The token limit of an answer.",
        show_default=f"{ANSWER_TOKENS}, or what the context leaves",
    ),
]
System = Annotated[str | None, Option(metavar="TEXT", help="A system prompt.")]
OneLoop = Annotated[
    list[str] | None,
    Option("--loop", metavar="SCHEDULE", help="One schedule.", show_default=DEFAULT_LOOP),
]
Device = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help=f"Plan for one of {', '.join(DEVICES)}, with the least time that the work could take.",
        callback=checked(published),
    ),
]
Raw = Annotated[bool, Option("--raw", help="Apply no chat template, and add no instruction.")]
Draft = Annotated[
    int | None,
    Option(
        metavar="N",
        min=0,
        help="The most tokens that a step may guess ahead for one reply, or 0 for none. In float32 "
        "it changes no token.",
        show_default="chosen by the engine",
    ),
]
BatchSize = Annotated[
    int | None,
    Option(metavar="N", min=1, help="Sequences in a batch.", show_default="from free memory"),
]


# Groups of flags: a command's parameter of one of these types becomes a flag for each field.


@dataclass(frozen=True)
class ModelOptions:
    heading: ClassVar = "The model"

    model: ModelFlag = None
    revision: Revision = None
    adapter: Adapter = None

    def find(self) -> "Source":
        from jaxloop.checkpoint.source import NO_ADAPTER, Source

        has_adapter = self.adapter not in (None, NO_ADAPTER)
        if self.model is None and has_adapter:  # an adapter names its own base model
            return Source.find(str(self.adapter), self.revision)
        model = SMALL_MODEL if self.model is None else self.model
        return Source.find(model, self.revision, self.adapter)


@dataclass(frozen=True)
class DeviceOptions:
    """The arguments of `load`."""

    heading: ClassVar = "Devices"

    dtype: Dtype = None
    mesh: MeshFlag = None
    quantize: Quantize = None
    layout: Layout = None


@dataclass(frozen=True)
class HostOptions:
    heading: ClassVar = "Several hosts"

    coordinator: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Process 0's address, and a free port."),
    ] = None
    num_processes: Annotated[
        int | None,
        Option(metavar="N", help="How many run this command."),
    ] = None
    process_id: Annotated[int | None, Option(metavar="I", help="This one's number, from 0.")] = None
    distributed: Annotated[
        bool,
        Option(
            "--distributed", help="Let JAX detect the hosts instead, on a TPU pod or under Slurm."
        ),
    ] = False

    def joined(self) -> AbstractContextManager[Together]:
        return cluster(self.coordinator, self.num_processes, self.process_id, self.distributed)


def schedules(
    first: list[str], loops: list[str], passes: str | None, config: Config
) -> list[Schedule]:
    """The distinct schedules: those in `first`, and then those that --loop and --passes name."""
    counts = None if passes is None else integers("--passes", passes)
    looped = at_passes(loops, counts, config) if loops or passes is not None else []
    distinct = distinct_schedules([*first, *looped], config)
    config.check_routing(any(schedule.reuses_routing for schedule in distinct))
    return distinct


def one_loop(loops: list[str] | None) -> str:
    loop, *others = loops or [DEFAULT_LOOP]
    if others:
        raise InputError(f"This command takes one --loop, and was given {1 + len(others)}.")
    return loop
