"""`jaxloop.train`: a training with no experiment around it."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import optax

from jaxloop.checkpoint.conversation import ASSISTANT, USER, is_conversation, turn
from jaxloop.checkpoint.hf_config import family_of
from jaxloop.checkpoint.origin import (
    as_trained_on,
    possible_fingerprints,
    possible_sources,
    tokenizer_of,
)
from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.devices import hosts
from jaxloop.errors import InputError, quote, require_integer
from jaxloop.model.decoder import Model
from jaxloop.model.inputs import as_token_lists
from jaxloop.schedule import LORA, Schedule, at_passes
from jaxloop.schedule.learned import WEIGHT_FILES
from jaxloop.training.curriculum import ItemGroup, as_text, in_epochs, turns_of, updates_of
from jaxloop.training.examples import Pair, checked_dialogue, reply_pairs
from jaxloop.training.folder import CHECKPOINT, Metrics
from jaxloop.training.optimizers import first_steps, optimizer_of
from jaxloop.training.recipe import Learning, Recipe
from jaxloop.training.starting_weights import layers_by_kind, starting_weights
from jaxloop.training.trainer import Trainer
from jaxloop.utils.files import claimed, local_path, read_json, write_json

_SETTINGS, _SCHEDULE, _EVENTS = "training.json", "schedule.json", "tensorboard"


def train(
    model: Model,
    schedule: str | os.PathLike[str] | Schedule | None,
    examples: Iterable[Any],
    *,
    learn: str | Sequence[str] = LORA,
    rank: int | None = None,
    train_layers: str | range | None = None,
    optimizer: optax.GradientTransformation | None = None,
    updates: int = Recipe().updates,
    update_items: int = Recipe().items,
    passes: str | Sequence[int] | None = None,
    backprop_passes: int | None = None,
    chat: bool = False,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    on_update: Callable[[int, Metrics], object] | None = None,
    tokenizer: Any = None,
) -> Schedule:
    """Train what a schedule can learn, to lower the mean loss a token. `model` stays as it was.

    Args:
        model: From `load`, on any mesh. On several hosts, every process makes the same call.
        schedule: The loop, or None for the plain model.
        examples: Pairs of a prompt and its completion, as texts or token ids, or conversations
            that end with the assistant's turn. They are shuffled, and used in epochs. Of an
            iterator, no more are read than the updates need.
        learn: scales, lora, pass-lora, map, inject or layers; or several, joined by commas.
        rank: Of a LoRA, a map or an injection; by default 16.
        train_layers: `"A:B"` or a range, for lora and layers. By default those that are repeated
            or, if none is, all.
        optimizer: Any of optax's. By default that of `jaxloop tune`.
        updates: How many to make.
        update_items: The examples in each.
        passes: The numbers of passes that the updates take in turn, or `"2:6"` to draw each from
            2 to 6. The result has the largest.
        backprop_passes: Stop the gradient before the last so many passes.
        chat: Take a pair as a user's turn and its reply, and not as plain text.
        seed: Of the starting weights, the order and the drawn passes.
        out: A folder for schedule.json, its weights and TensorBoard's events. The same call
            resumes a training there.
        on_update: Called as `on_update(update, metrics)`, with updates counted from 1. `metrics`
            has `loss`, `gradient_norm`, `tokens`, `tokens_a_second` and `flops`.
        tokenizer: A transformers tokenizer, in place of the checkpoint's.

    Returns:
        The schedule, with what it has learned.

    Example:
        >>> looped = jaxloop.train(model, "block:1:3x2", [("1 + 1 =", " 2")], updates=1)
        >>> [weights.kind for weights in looped.weights]
        ['lora']
    """
    if not isinstance(model, Model):
        raise InputError(f"train takes a model from jaxloop.load, not {quote(model)}.")
    learning = Learning.of(learn, rank, train_layers, passes, backprop_passes)
    recipe = Recipe(updates, update_items).checked()
    seed = require_integer("seed", seed, least=0)
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise InputError("optimizer must be one of optax's, such as optax.adamw(1e-3).")
    loops = at_passes([Schedule.parse(schedule, model.config)], learning.passes, model.config)
    layers = layers_by_kind(learning, loops[-1])
    if isinstance(examples, str | os.PathLike) or not isinstance(examples, Iterable):
        raise InputError(f"examples must be pairs or conversations, not {quote(examples)}.")
    needed = recipe.updates * recipe.items
    pool = examples if isinstance(examples, Sequence) else list(islice(examples, needed))
    if not pool:
        raise InputError("There are no examples to train on.")
    pairs_of = _encoder(model, tokenizer, chat=chat, ends_replies=learning.has_weights)
    digest = hashlib.sha256()  # it checks every example that will be used, before the first update
    for index in islice(in_epochs(len(pool), [seed]), min(needed, len(pool))):
        for prompt, end in pairs_of(f"examples[{index}]", pool[index]):
            model.config.check_context(len(prompt), len(end) - 1)
            digest.update(repr((prompt, end)).encode())

    sources = possible_sources(model)
    trained_on = as_trained_on(sources[0], possible_fingerprints(model)) if sources else None
    fused = family_of(sources[0]).fused_parts if sources else []
    starts = starting_weights(model, layers, loops[-1], learning.rank or 0, [seed], fused)
    starts = [replace(weights, trained_on=trained_on) for weights in starts]
    settings = {"schedule": str(loops[-1]), "seed": seed, "examples": digest.hexdigest()[:16]}
    settings |= {"updates": recipe.updates, "update_items": recipe.items, **learning._asdict()}
    hosts.require_same_call(model.mesh, **settings)

    def items_of(index: int) -> ItemGroup:
        return [[as_text(model, loops[-1], *pair)] for pair in pairs_of("", pool[index])]

    optimizer = optimizer or optimizer_of(recipe)
    with ExitStack() as stack:
        folder = None if out is None else local_path(out)
        trainer = Trainer(
            model,
            [loop.with_weights(*starts) for loop in loops],
            learning,
            checkpoints=folder,
            events=folder and folder / _EVENTS,
            on_update=on_update,
        )
        if folder is not None:
            settings["model"] = trained_on and trained_on.fingerprints
            settings["optimizer's steps"] = first_steps(optimizer, trainer.start)
            hosts.from_first(lambda: _claim(stack, folder, settings))
        turns = turns_of(len(loops), [seed], drawn=learning.draws_passes)
        order = in_epochs(len(pool), [seed])
        stream = updates_of(items_of, order, min(recipe.items, len(pool)), turns)
        trained = trainer.run(optimizer, stream, recipe.updates).schedule
        if folder is not None:
            hosts.from_first(
                lambda: trained.save(folder / _SCHEDULE) if not trained.has_code else None
            )
    return trained


def _encoder(
    model: Model, tokenizer: Any, *, chat: bool, ends_replies: bool
) -> Callable[[str, Any], list[Pair]]:
    """A function from an example's name and the example to its pairs of token ids."""
    config = model.config

    @cache
    def chat_and_end(is_chat: bool) -> tuple[Chat, list[int]]:
        encoder = Chat(
            tokenizer_of(model, tokenizer), raw=not is_chat, context=config.context_length
        )
        if is_chat and not encoder.templated:
            raise InputError("A conversation needs a chat template, and this tokenizer has none.")
        end = encoder.end_of_turn if is_chat else encoder.end_of_text
        return encoder, end(config.stop_ids) if ends_replies else []

    def pairs_of(name: str, example: Any) -> list[Pair]:
        if is_conversation(example):
            encoder, end = chat_and_end(True)
            pairs = reply_pairs(encoder, checked_dialogue(name, example), end)
        elif not isinstance(example, list | tuple) or len(example) != 2:
            raise InputError(
                f"{name} must be (prompt, completion) or a list of turns, not {quote(example)}."
            )
        elif all(isinstance(text, str) for text in example):
            encoder, end = chat_and_end(chat)
            pairs = reply_pairs(encoder, [turn(USER, example[0]), turn(ASSISTANT, example[1])], end)
        else:
            prompt, completion = as_token_lists(example, name, config)
            pairs = [(prompt.tolist(), completion.tolist())]
        if not all(prompt and end for prompt, end in pairs):
            raise InputError(f"{name} has an empty prompt or completion.")
        return pairs

    return pairs_of


def _claim(stack: ExitStack, folder: Path, settings: dict[str, Any]) -> None:
    """Claim a folder until `stack` closes, unless it holds something else."""
    stack.enter_context(claimed(folder))
    path = folder / _SETTINGS
    asked = {name: list(x) if isinstance(x, tuple) else x for name, x in settings.items()}
    if path.exists():
        stored = read_json(path)
        for name, value in asked.items():
            if stored.get(name) != value:
                raise InputError(
                    f"{folder} holds a training with {name} {quote(stored.get(name))}, not "
                    f"{quote(value)}. It is left as it is; choose another folder."
                )
        return
    for name in (_SCHEDULE, CHECKPOINT, *WEIGHT_FILES.values()):
        if (folder / name).exists():
            raise InputError(
                f"{folder} has a {name} that is not of this training. Choose another folder."
            )
    write_json(path, {"format_version": 1} | asked)
