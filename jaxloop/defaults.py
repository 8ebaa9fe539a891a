"""Defaults that are the same on every machine, and how a default token limit gives way."""

import logging

from jaxloop.errors import require_integer
from jaxloop.model.config import Config

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWER_TOKENS = 16
REPLY_TOKENS = 1024  # in `jaxloop generate` and `jaxloop chat`
FILE_ANSWER_TOKENS = 512  # on a user's file, where a model may work its answer out unasked

logger = logging.getLogger(__name__)


def fitted_token_limit(config: Config, prompt_tokens: int, given: int | None, default: int) -> int:
    """The user's token limit, which must fit the context, or else the default, cut to fit."""
    least = 1 if given is None else require_integer("A token limit", given)
    config.check_context(prompt_tokens, least)
    if given is not None:
        return least
    room = config.context_length - prompt_tokens
    if room < default:
        logger.warning(
            "The limit of %d tokens is cut to %d, which is what a prompt of %d leaves of the "
            "model's context of %d.",
            default,
            room,
            prompt_tokens,
            config.context_length,
        )
    return min(default, room)
