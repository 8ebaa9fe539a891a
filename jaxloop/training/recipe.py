"""What a training learns, and how. It has no JAX in it, so that bad flags are refused at once."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxloop.errors import InputError, quote, require_integer, require_list
from jaxloop.schedule.learned import INJECT, KINDS, LAYERS, LORA, MAP, PASS_LORA, RANK, SCALES
from jaxloop.schedule.lists import MAX_PASS_COUNTS
from jaxloop.utils.options import require_choice

LEARNING_RATES = {SCALES: 0.03, LAYERS: 5e-5} | dict.fromkeys((LORA, PASS_LORA, MAP, INJECT), 0.002)
OPTIMIZERS = ADAMW, MUON = "adamw", "muon"


class Recipe(NamedTuple):
    updates: int = 100
    items: int = 8  # in an update
    learning_rate: float | None = None  # at its peak, of the kind whose usual rate is lowest
    optimizer: str = ADAMW
    warmup: int = 0  # updates

    def checked(self, kinds: Sequence[str] = (SCALES,)) -> "Recipe":
        rate = usual_rate(kinds) if self.learning_rate is None else self.learning_rate
        if not 0 < rate < math.inf:
            raise InputError(f"The learning rate must be above 0, not {quote(rate)}.")
        updates = require_integer("updates", self.updates, most=1_000_000)
        return Recipe(
            updates,
            require_integer("items", self.items),
            float(rate),
            require_choice("optimizer", str(self.optimizer).lower(), OPTIMIZERS),
            require_integer("warmup", self.warmup, 0, updates - 1),
        )


def usual_rate(kinds: Sequence[str]) -> float:
    return min(LEARNING_RATES[kind] for kind in kinds)


class Learning(NamedTuple):
    """What is trained, and through which passes."""

    kinds: tuple[str, ...]
    rank: int | None = None  # None unless a kind has one
    layers: str | None = None  # A:B, for a LoRA or whole layers
    passes: tuple[int, ...] | None = None
    draws_passes: bool = False  # or else the updates take them in turn
    backprop_passes: int | None = None

    @classmethod
    def of(
        cls,
        learn: str | Sequence[str],
        rank: int | None = None,
        train_layers: str | range | None = None,
        passes: str | Sequence[int] | None = None,
        backprop_passes: int | None = None,
    ) -> "Learning":
        """Checked, from the arguments of `train` and the flags of `tune`."""
        names = learn.split(",") if isinstance(learn, str) else require_list("learn", learn)
        asked = {
            require_choice("thing to learn", str(n).strip().lower(), KINDS) for n in names or [""]
        }
        kinds = tuple(kind for kind in KINDS if kind in asked)
        has_rank = bool(asked - {SCALES, LAYERS})
        if rank is not None and not has_rank:
            raise InputError(f"--rank is for --learn lora or map, and not for {kinds[0]}.")
        if passes is not None and SCALES in asked:
            raise InputError("--passes is for --learn lora or map, and not for scales.")
        if train_layers is not None and not asked & {LORA, LAYERS}:
            raise InputError("--train-layers is for --learn lora or layers.")
        if has_rank:
            rank = require_integer("rank", RANK if rank is None else rank, most=1024)
        if backprop_passes is not None:
            backprop_passes = require_integer("backprop_passes", backprop_passes)
        if isinstance(train_layers, range):
            train_layers = f"{train_layers.start}:{train_layers.stop}"
        if train_layers is not None:
            train_layers = "{}:{}".format(*_bounds("--train-layers", train_layers, "12:30"))
        return cls(kinds, rank, train_layers, *_passes(passes), backprop_passes)

    @property
    def has_weights(self) -> bool:
        return self.kinds != (SCALES,)

    def trained_layers(self, num_layers: int) -> range | None:
        if self.layers is None:
            return None
        start, stop = map(int, self.layers.split(":"))
        if not start < stop <= num_layers:
            raise InputError(
                f"--train-layers {self.layers} must name some of the layers 0:{num_layers}."
            )
        return range(start, stop)


def _passes(given: str | Sequence[int] | None) -> tuple[tuple[int, ...] | None, bool]:
    """The numbers of passes, from the least, and whether they are drawn."""
    if given is None:
        return None, False
    is_drawn = isinstance(given, str)
    if isinstance(given, str):
        least, most = _bounds("--passes", given, "2:6")
        given = range(least, min(most, least + MAX_PASS_COUNTS) + 1)
    counts = {require_integer("passes", count) for count in require_list("passes", given)}
    if not 0 < len(counts) <= MAX_PASS_COUNTS:
        raise InputError(f"Give from 1 to {MAX_PASS_COUNTS} numbers of passes, as in 2,4 or 2:6.")
    return tuple(sorted(counts)), is_drawn


def _bounds(flag: str, text: object, example: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*:\s*(\d{1,9})\s*", str(text))
    if match is None:
        raise InputError(f"Bad {flag} {quote(text)}: write two whole numbers, as in {example}.")
    return int(match[1]), int(match[2])
