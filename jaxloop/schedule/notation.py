"""The schedule notation: text <-> spans, or the pieces of a path. Plain Python."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby, pairwise
from typing import NamedTuple

from jaxloop.errors import InputError, quote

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
_OPTION = re.compile(
    rf"(step|anchor|scale)=({_NUMBER}/{_NUMBER}|{_NUMBER}|(?:{_NUMBER})?\.{_NUMBER})"
)
_MOST = {"step": 100, "anchor": 1, "scale": 100}
_FORMS = (
    "none, layer:2:4x3, layer:2:7:2x2, block:2:5x2, block:1:6/2x2, model:x2, "
    "spans joined by +, or path:0:3,5,4:8"
)


class Step(NamedTuple):
    """One execution of one layer. The defaults are a plain one."""

    layer: int
    scales: tuple[float, float] = (1.0, 1.0)  # of attention's output, and of the MLP's
    opens: bool = False  # a damped pass, whose input is therefore kept
    size: float = 1.0  # how far to go from that input to this layer's output
    keeps: bool = False  # this layer's output, as the anchor
    anchor: float = 0.0  # how far to go from the result to the anchor


class Damping(NamedTuple):
    step: Fraction = Fraction(1)
    anchor: Fraction = Fraction(0)
    scale: Fraction = Fraction(1)

    def __str__(self) -> str:
        options = zip(self._fields, self, Damping(), strict=True)
        return "".join(f"@{name}={_number(ours)}" for name, ours, plain in options if ours != plain)


@dataclass(frozen=True)
class Span:
    """A stretch of layers, cut into units that each run `passes` times before the next."""

    kind: str
    layers: range
    every: int  # the distance from one unit's first layer to the next unit's
    passes: int
    damping: Damping

    @property
    def units(self) -> list[range]:
        size = 1 if self.kind == "layer" else self.every
        return [self.layers[at : at + size] for at in range(0, len(self.layers), self.every)]

    @property
    def extra_steps(self) -> int:
        return sum(map(len, self.units)) * (self.passes - 1)

    def steps(self, unit: range) -> Iterator[Step]:
        size, anchor, scale = map(float, self.damping)
        for done in range(self.passes):
            for layer in unit:
                closes = layer == unit[-1]
                yield Step(
                    layer,
                    scales=(scale, scale) if done else (1.0, 1.0),
                    opens=layer == unit[0] and size != 1,
                    size=size if closes else 1.0,
                    keeps=closes and done == 0 and anchor != 0,
                    anchor=anchor if closes and done == self.passes - 1 else 0.0,
                )

    def __str__(self) -> str:
        if self.kind == "model":
            return f"model:x{self.passes}{self.damping}"
        mark, default = (":", 1) if self.kind == "layer" else ("/", len(self.layers))
        every = "" if self.every == default else f"{mark}{self.every}"
        bounds = f"{self.layers.start}:{self.layers.stop}"
        return f"{self.kind}:{bounds}{every}x{self.passes}{self.damping}"


class Form(NamedTuple):
    """A schedule as it is written. With neither part, it is the plain model."""

    spans: tuple[Span, ...] = ()
    pieces: tuple[range, ...] = ()  # of a `path:` schedule, which has no spans

    def steps(self, num_layers: int) -> Iterator[Step]:
        if self.pieces:
            yield from (Step(layer) for piece in self.pieces for layer in piece)
            return
        reached = 0
        for span in self.spans:
            for unit in span.units:
                yield from map(Step, range(reached, unit.start))
                yield from span.steps(unit)
                reached = unit.stop
        yield from map(Step, range(reached, num_layers))

    def __str__(self) -> str:
        if self.pieces:
            return "path:" + ",".join(
                f"{piece.start}:{piece.stop}" if len(piece) > 1 else str(piece.start)
                for piece in self.pieces
            )
        return "+".join(map(str, self.spans)) or "none"


def parse(text: object, num_layers: int) -> Form:
    """Its errors are clauses, for the caller to put after the text."""
    if not isinstance(text, str):
        raise InputError(f"expected text, one of {_FORMS}")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"it is over the limit of {MAX_CHARACTERS:,} characters")
    text = text.strip().lower()
    if not text:
        raise InputError("it is empty; the plain model is 'none'")
    if "@learned" in text:
        raise InputError("learned scales have no notation; give the .json file that holds them")
    if "@" in text and text.startswith(("path:", "none")):
        raise InputError("damping follows a span, and cannot follow path: or none")
    if text == "none":
        return Form()

    if text.startswith("path:"):
        parts = text.removeprefix("path:").split(",")
        pieces = [_parse_piece(part.strip(), num_layers) for part in parts]
        _check_steps(sum(map(len, pieces)))
        return Form(pieces=_join_consecutive(pieces))

    spans = [_parse_span(part.strip(), num_layers) for part in text.split("+")]
    spans.sort(key=lambda span: span.layers.start)
    for first, second in pairwise(spans):
        if second.layers.start < first.layers.stop:
            raise InputError(f"{first} and {second} overlap; use path: for such an order")
    _check_steps(num_layers + sum(span.extra_steps for span in spans))
    return Form(tuple(spans))


def _parse_span(text: str, num_layers: int) -> Span:
    text, *options = text.split("@")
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
    return Span(kind, layers, min(every, len(layers)), passes, _parse_damping(options))


def _parse_damping(options: list[str]) -> Damping:
    values: dict[str, Fraction] = {}
    for option in options:
        match = _OPTION.fullmatch(option)
        if match is None or re.search("/0+$", option):
            raise InputError(
                f"cannot read the damping {quote('@' + option)}; write @step=1/6, @anchor=0.5 or "
                "@scale=0.25"
            )
        name, value = match[1], Fraction(match[2])
        if name in values:
            raise InputError(f"@{name} is given twice")
        if value > _MOST[name]:
            raise InputError(f"@{name} must be from 0 to {_MOST[name]}")
        values[name] = value
    return Damping(**values)


def _number(value: Fraction) -> str:
    """A decimal where one is exact, and else a fraction."""
    digits = value * 10**100
    if digits.denominator != 1:
        return str(value)
    whole, part = divmod(int(digits), 10**100)
    return f"{whole}.{part:0100}".rstrip("0").rstrip(".")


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
