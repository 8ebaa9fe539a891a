"""`jaxloop generate`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument

from jaxloop.commands import flags
from jaxloop.commands.streaming import ReplyOptions, heading, print_reply
from jaxloop.defaults import REPLY_TOKENS, fitted_token_limit
from jaxloop.errors import InputError

EPILOG = f"""{flags.SCHEDULES_HELP}
Example:

    jaxloop generate "Why is the sky blue?" --loop block:13:17x2 --loop model:x2 --max-new-tokens 40
"""


def command(
    prompt: Annotated[str, Argument(metavar="PROMPT", help="What the user says to the model.")],
    *,
    checkpoint: flags.ModelOptions,
    loops: flags.Loops = None,
    passes: flags.Passes = None,
    raw: flags.Raw = False,
    system: flags.System = None,
    draft: flags.Draft = None,
    reply_options: ReplyOptions,
    device_options: flags.DeviceOptions,
    hosts: flags.HostOptions,
) -> None:
    """Stream one prompt's replies under several schedules, one after another.

    The plain model's reply comes first. Decoding is pure argmax unless --temperature, --top-k or
    --top-p is given.
    """
    from jaxloop.checkpoint.hf_config import read_config
    from jaxloop.checkpoint.origin import require_trained_on

    if not prompt:
        raise InputError("The prompt is empty.")
    with hosts.joined() as together:
        with together():
            source = checkpoint.find()
            config = read_config(source)
            schedules = flags.schedules(
                ["none"], loops or [config.stack.default_loop], passes, config
            )
            require_trained_on(source, schedules)

            from jaxloop import load_tokenizer
            from jaxloop.checkpoint.conversation import SYSTEM, USER, turn
            from jaxloop.checkpoint.identity import agree_on_model
            from jaxloop.checkpoint.loading import compact_placement, load_compact
            from jaxloop.checkpoint.tokenizer import Chat
            from jaxloop.devices.hosts import is_first, require_same
            from jaxloop.engine.engine import Engine
            from jaxloop.engine.online import online_limits
            from jaxloop.generation.replying import Replier

            chat = Chat(load_tokenizer(source), raw=raw, context=config.context_length)
            turns = [turn(SYSTEM, system)] if system else []
            ids = chat.encode(chat.prompt([*turns, turn(USER, prompt)]))
            token_limit = fitted_token_limit(
                config, len(ids), reply_options.max_new_tokens, REPLY_TOKENS
            )
            require_same(
                {"loops": list(map(str, schedules)), "prompt": ids, "draft": draft}
                | asdict(reply_options)
            )
            agree_on_model(source, compact_placement(source, **asdict(device_options)))

        model = load_compact(source, **asdict(device_options))
        for schedule in schedules:
            context = max(3, len(ids) + token_limit)  # 3 is the least that an engine takes
            limits, _ = online_limits(model, [schedule], 1, context, draft)
            replier = Replier(model, Engine(model, schedule, limits), 0, chat)
            pieces = reply_options.pieces(replier, ids, token_limit)
            if is_first():
                print(heading(schedule), flush=True)
                print_reply(replier, pieces)
            else:
                list(pieces)  # every process takes part in every step
