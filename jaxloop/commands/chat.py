"""`jaxloop chat`."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from threading import Event
from typing import Annotated

from typer import Option

from jaxloop.commands import flags
from jaxloop.commands.streaming import ReplyOptions, heading, print_reply
from jaxloop.defaults import REPLY_TOKENS
from jaxloop.errors import InputError

logger = logging.getLogger(__name__)

EPILOG = f"""{flags.SCHEDULES_HELP}
Example:

    jaxloop chat --loop none --loop block:13:17x2 --system "Answer in one sentence."
"""
_CLEAR, _EXIT = "/clear", "/exit"


def command(
    *,
    checkpoint: flags.ModelOptions,
    loops: Annotated[
        list[str] | None,
        Option(
            "--loop",
            metavar="SCHEDULE",
            help="A schedule (see below). With several, each answers every turn.",
            show_default="none",
        ),
    ] = None,
    passes: flags.Passes = None,
    system: flags.System = None,
    draft: flags.Draft = None,
    reply_options: ReplyOptions,
    device_options: flags.DeviceOptions,
) -> None:
    """Talk to a model in the terminal, under one schedule or several.

    Each schedule has a conversation of its own: your turns, and its replies. Ctrl-C ends a reply,
    /clear starts again, and /exit or Ctrl-D leaves. From a pipe, each line is a turn.
    """
    from jaxloop.checkpoint.hf_config import read_config
    from jaxloop.checkpoint.origin import require_trained_on

    source = checkpoint.find()
    config = read_config(source)
    default = [] if loops or passes else ["none"]
    schedules = flags.schedules(default, loops or [], passes, config)
    require_trained_on(source, schedules)

    from jaxloop import load_tokenizer
    from jaxloop.checkpoint.conversation import ASSISTANT, SYSTEM, USER, turn
    from jaxloop.checkpoint.loading import load_compact
    from jaxloop.checkpoint.tokenizer import Chat
    from jaxloop.engine.engine import Engine
    from jaxloop.engine.online import online_limits
    from jaxloop.generation.replying import Replier

    chat = Chat(load_tokenizer(source), context=config.context_length)
    model = load_compact(source, **asdict(device_options))
    limits, context = online_limits(model, schedules, rows=1, draft=draft)
    engine = Engine(model, schedules, limits)
    repliers = [Replier(model, engine, index, chat) for index in range(len(schedules))]
    opening = [turn(SYSTEM, system)] if system else []
    histories = [list(opening) for _ in repliers]
    logger.info("Ctrl-C ends a reply, %s starts again, and Ctrl-D leaves.", _CLEAR)

    interrupted = Event()
    for message in _messages():
        if message == _CLEAR:
            histories = [list(opening) for _ in repliers]
            continue
        try:
            prompts = [chat.encode(chat.prompt([*past, turn(USER, message)])) for past in histories]
            _require_room(max(map(len, prompts)), context)
        except InputError as problem:
            if not sys.stdin.isatty():
                raise
            print(f"Error: {problem}", file=sys.stderr)
            continue
        # Ctrl-C only sets a flag: an exception within a step would lose the engine's cache.
        signal.signal(signal.SIGINT, lambda *_: interrupted.set())
        for replier, history, ids in zip(repliers, histories, prompts, strict=True):
            if len(repliers) > 1:
                print(heading(replier.schedule), flush=True)
            interrupted.clear()
            token_limit = min(reply_options.max_new_tokens or REPLY_TOKENS, context - len(ids))
            pieces = reply_options.pieces(replier, ids, token_limit)
            reply = print_reply(replier, pieces, interrupted.is_set)
            history += [turn(USER, message), turn(ASSISTANT, reply)]


def _require_room(tokens: int, context: int) -> None:
    if tokens >= context:
        raise InputError(
            f"With that message the conversation has {tokens:,} tokens, and the context holds "
            f"{context:,}. Send a shorter one, or start again with {_CLEAR}."
        )


def _messages() -> Iterator[str]:
    """The user's turns, until the input ends. In a terminal, Ctrl-C drops the line being typed."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):  # Windows has none
            import readline  # noqa: F401 (it gives `input` editing and a history)
    while True:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            line = input("> " if is_terminal else "").strip()
        except KeyboardInterrupt:
            if not is_terminal:
                raise
            print()
            continue
        except EOFError:
            print(end="\n" if is_terminal else "")
            return
        if line == _EXIT:
            return
        if line:
            yield line
