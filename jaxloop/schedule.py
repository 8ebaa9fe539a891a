"""The schedule notation: text -> spans -> the order in which layers run. Plain Python."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import groupby, pairwise

from jaxloop.errors import InputError, quote, require_integer

MAX_STEPS = 10_000
MAX_CHARACTERS = 200_000

_NUMBER = "[0-9]{1,100}"
_BOUND = rf"(?:{_NUMBER}(?:\.{_NUMBER})?%|{_NUMBER})"
_RANGE = f"(?P<start>{_BOUND}):(?P<stop>{_BOUND})"
_PASSES = f"x(?P<passes>{_NUMBER})"
_SPANS = {
    "layer": re.compile(f"layer:{_RANGE}(?::(?P<every>{_NUMBER}))?{_PASSES}"),
    "block": re.compile(f"block:{_RANGE}(?:/(?P<every>{_NUMBER}))?{_PASSES}"),
    "model": re.compile(f"model:{_PASSES}"),
}
_PATH_PIECE = re.compile(f"(?P<start>{_BOUND})(?::(?P<stop>{_BOUND}))?")
_FORMS = (
    "none, layer:2:4x3, layer:2:7:2x2, block:2:5x2, block:1:6/2x2, model:x2, "
    "spans joined by +, or path:0:3,5,4:8"
)


@dataclass(frozen=True)
class Span:
    """A stretch of layers, cut into units that each run `passes` times before the next."""

    kind: str
    layers: range
    every: int  # the distance from one unit's first layer to the next unit's
    passes: int

    @property
    def units(self) -> list[range]:
        size = 1 if self.kind == "layer" else self.every
        return [self.layers[at : at + size] for at in range(0, len(self.layers), self.every)]

    @property
    def extra_steps(self) -> int:
        return sum(map(len, self.units)) * (self.passes - 1)

    def __str__(self) -> str:
        if self.kind == "model":
            return f"model:x{self.passes}"
        mark, default = (":", 1) if self.kind == "layer" else ("/", len(self.layers))
        every = "" if self.every == default else f"{mark}{self.every}"
        return f"{self.kind}:{self.layers.start}:{self.layers.stop}{every}x{self.passes}"


@dataclass(frozen=True, repr=False)
class Schedule:
    """The order in which a model of `num_layers` layers runs them. Make one with `parse`.

    It is hashable, and its `str` is its canonical text.
    """

    num_layers: int
    _spans: tuple[Span, ...] = ()
    _pieces: tuple[range, ...] = ()  # of a `path:` schedule, which has no spans

    @classmethod
    def parse(cls, text: str | Schedule | None, num_layers: int) -> Schedule:
        """Read the notation. None is the plain model, and a Schedule is checked for its depth."""
        num_layers = require_integer("num_layers", num_layers, most=MAX_STEPS)
        if text is None:
            return cls(num_layers)
        try:
            if isinstance(text, Schedule):
                if text.num_layers != num_layers:
                    raise InputError(f"it is for {text.num_layers} layers, not {num_layers}")
                return text
            return _parse(text, num_layers)
        except InputError as problem:
            raise InputError(f"Bad schedule {quote(text)}: {problem}.") from None

    @cached_property
    def path(self) -> tuple[int, ...]:
        """The layer that each step runs."""
        if self._pieces:
            return tuple(layer for piece in self._pieces for layer in piece)
        path: list[int] = []
        reached = 0
        for span in self._spans:
            for unit in span.units:
                path += [*range(reached, unit.start), *list(unit) * span.passes]
                reached = unit.stop
        return (*path, *range(reached, self.num_layers))

    def __str__(self) -> str:
        if self._pieces:
            return "path:" + ",".join(
                f"{piece.start}:{piece.stop}" if len(piece) > 1 else str(piece.start)
                for piece in self._pieces
            )
        return "+".join(map(str, self._spans)) or "none"

    def __repr__(self) -> str:
        return f"Schedule.parse({str(self)!r}, num_layers={self.num_layers})"


def distinct_schedules(texts: Iterable[str | None], num_layers: int) -> list[Schedule]:
    """In the order given, with two spellings of one schedule counted once."""
    return list(dict.fromkeys(Schedule.parse(text, num_layers) for text in texts))


def _parse(text: str, num_layers: int) -> Schedule:
    if not isinstance(text, str):
        raise InputError(f"expected text, one of {_FORMS}")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"it is over the limit of {MAX_CHARACTERS:,} characters")
    text = text.strip().lower()
    if not text:
        raise InputError("it is empty; the plain model is 'none'")
    if "@" in text:
        raise InputError("damping (@step, @anchor, @scale) is not supported")
    if text == "none":
        return Schedule(num_layers)

    if text.startswith("path:"):
        parts = text.removeprefix("path:").split(",")
        pieces = [_parse_piece(part.strip(), num_layers) for part in parts]
        _check_steps(sum(map(len, pieces)))
        return Schedule(num_layers, _pieces=_join_consecutive(pieces))

    spans = [_parse_span(part.strip(), num_layers) for part in text.split("+")]
    spans.sort(key=lambda span: span.layers.start)
    for first, second in pairwise(spans):
        if second.layers.start < first.layers.stop:
            raise InputError(f"{first} and {second} overlap; use path: for such an order")
    _check_steps(num_layers + sum(span.extra_steps for span in spans))
    return Schedule(num_layers, tuple(spans))


def _parse_span(text: str, num_layers: int) -> Span:
    kind = text.partition(":")[0]
    match = _SPANS[kind].fullmatch(text) if kind in _SPANS else None
    if match is None:
        if kind in _SPANS and _SPANS[kind].fullmatch(text + "x2"):
            raise InputError(f"the number of passes is missing, as in {text}x2")
        raise InputError(f"cannot read {quote(text)}; the forms are {_FORMS}")
    parts = match.groupdict()
    layers = _layers(parts.get("start", "0"), parts.get("stop", "100%"), num_layers)
    every = int(parts.get("every") or (1 if kind == "layer" else len(layers)))
    passes = int(parts["passes"])
    if every == 0:
        raise InputError(f"the {'stride' if kind == 'layer' else 'block size'} must be at least 1")
    if passes == 0:
        raise InputError("x0 would run no pass; x1 is the plain model, and path: skips layers")
    return Span(kind, layers, min(every, len(layers)), passes)


def _parse_piece(text: str, num_layers: int) -> range:
    match = _PATH_PIECE.fullmatch(text)
    if match is None:
        raise InputError(f"cannot read {quote(text)}; a path lists layers, as in path:0:3,5,4:8")
    stop = match["stop"] or str(_index(match["start"], num_layers) + 1)
    return _layers(match["start"], stop, num_layers)


def _index(bound: str, num_layers: int) -> int:
    return Fraction(bound[:-1]) * num_layers // 100 if bound.endswith("%") else int(bound)


def _layers(first: str, last: str, num_layers: int) -> range:
    start, stop = _index(first, num_layers), _index(last, num_layers)
    name = f"{first}:{last}"
    if "%" in name:
        name += f", which is {start}:{stop} of {num_layers} layers,"
    if start > stop:
        raise InputError(f"{name} is reversed; the lower bound comes first")
    if start == stop:
        raise InputError(f"{name} is empty; the upper bound is left out, as in a Python slice")
    if stop > num_layers:
        raise InputError(
            f"layer {stop - 1} is past the last; the model has {num_layers} layers, "
            f"0 to {num_layers - 1}"
        )
    return range(start, stop)


def _check_steps(steps: int) -> None:
    if steps > MAX_STEPS:
        raise InputError(f"it has {steps:,} steps, over the limit of {MAX_STEPS:,}")


def _join_consecutive(pieces: list[range]) -> tuple[range, ...]:
    """The same layers in the fewest ranges, so that equal paths have equal text."""
    steps = enumerate(layer for piece in pieces for layer in piece)
    runs = ([layer for _, layer in run] for _, run in groupby(steps, lambda s: s[1] - s[0]))
    return tuple(range(run[0], run[-1] + 1) for run in runs)
