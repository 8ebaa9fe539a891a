"""The loss on a page of ordinary prose, which shows what a loop does outside its task."""

import math
from collections.abc import Iterable, Sequence
from importlib.resources import files

from eval.store.entries import Loss
from jaxloop import Config, Model
from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.generation import refuse_if_plain, score_each
from jaxloop.schedule import Schedule

PROSE = (files(__package__) / "prose.txt").read_text("utf-8")


def prose_ids(chat: Chat, config: Config) -> list[int]:
    """The page's token ids, led by any BOS, without which Gemma's loss means little."""
    return chat.encode(PROSE, as_plain_text=True)[: config.context_length]


def loss_on_prose(
    model: Model, chat: Chat, schedules: Sequence[Schedule], stored: Iterable[Loss] = ()
) -> list[Loss]:
    """Each schedule's loss on the page of prose.

    All the text counts as a prompt, so that `@on=prompt` loops it. If a folder's `stored` losses
    were measured with no BOS, so are these.
    """
    first, *rest = prose_ids(chat, model.config)
    if any(loss.tokens < len(rest) for loss in stored):
        first, *rest = rest
    losses = []
    for schedule, ended in score_each(model, [[first]], [rest], schedules, all_prompt=True):
        nats = -ended[0].log_probability / len(rest)
        if not math.isfinite(nats):
            refuse_if_plain(model, schedule, [first, *rest], "a page of prose")
        losses.append(Loss(str(schedule), len(rest), nats if math.isfinite(nats) else None))
    return losses
