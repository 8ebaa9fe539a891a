"""What `generate` and `chat` share: their sampling flags, and the printing of a reply."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar

from typer import Option

from jaxloop.defaults import REPLY_TOKENS
from jaxloop.schedule import Schedule
from jaxloop.utils.options import check_sampling

if TYPE_CHECKING:
    from jaxloop.generation.replying import Replier


@dataclass(frozen=True)
class ReplyOptions:
    heading: ClassVar = "The reply"

    max_new_tokens: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="The token limit of a reply.",
            show_default=f"{REPLY_TOKENS}, or what the context leaves",
        ),
    ] = None
    temperature: Annotated[
        float | None, Option(metavar="T", help="Sample at this temperature.")
    ] = None
    top_k: Annotated[
        int | None, Option(metavar="K", help="Sample from the K likeliest tokens.")
    ] = None
    top_p: Annotated[
        float | None, Option(metavar="P", help="Sample from the likeliest tokens, up to mass P.")
    ] = None
    seed: Annotated[int, Option(metavar="N", min=0, help="The seed for sampling.")] = 0

    def __post_init__(self) -> None:
        check_sampling(self.temperature, self.top_k, self.top_p)

    def pieces(
        self, replier: "Replier", ids: list[int], token_limit: int
    ) -> Generator[str, None, None]:
        from jaxloop.engine.requests import Sampler

        sampler = Sampler.of(self.temperature, self.top_k, self.top_p)
        return replier.reply(ids, token_limit, sampler, self.seed)


def heading(schedule: Schedule) -> str:
    name = schedule if schedule.file is None else f"{schedule.file}, {schedule}"
    return f"--- {name}, {len(schedule.path)} steps"


def print_reply(
    replier: "Replier",
    pieces: Generator[str, None, None],
    is_interrupted: Callable[[], bool] = lambda: False,
) -> str:
    """Print a reply as it comes, and why it ended if it was cut short. Returns its text."""
    from jaxloop.utils.terminal import printable

    text = ""
    with closing(pieces):
        for piece in pieces:
            text += piece
            print(printable(piece), end="", flush=True)
            if is_interrupted():
                break
    print(f"\n[{replier.remark}]" if replier.remark else "", flush=True)
    return text
