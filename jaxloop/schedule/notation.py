"""The parser of the schedule notation: text -> spans, or the pieces of a path."""

import re
from collections.abc import Iterable
from fractions import Fraction
from itertools import pairwise
from typing import Any, get_args

from jaxloop.errors import InputError, quote
from jaxloop.schedule.spans import Form, Span, SpanOptions
from jaxloop.schedule.stack import Stack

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
    "own": re.compile(f"own:{_PASSES}"),
}
_PATH_PIECE = re.compile(f"(?P<start>{_BOUND})(?::(?P<stop>{_BOUND}))?")
_DECIMAL = rf"{_NUMBER}|(?:{_NUMBER})?\.{_NUMBER}"
_VALUE = re.compile(rf"{_NUMBER}/(?!0+$){_NUMBER}|{_DECIMAL}|[0-9](?:\.[0-9]{{1,20}})?e-?0?[0-9]")
# A span's options: the largest value of each that takes a number, and the words of the others.
_OPTIONS = {name: get_args(kind) for name, kind in SpanOptions.__annotations__.items()}
_LARGEST = {name: values[1] for name, values in _OPTIONS.items() if values[0] is Fraction}
_WORDS = {name: values for name, values in _OPTIONS.items() if name not in _LARGEST}
_FORMS = (
    "none, layer:2:4x3, layer:2:7:2x2, block:2:5x2, block:1:6/2x2, model:x2, "
    "spans joined by +, or path:0:3,5,4:8"
)


def parse(text: object, stack: Stack) -> Form:
    """Read a schedule's text as spans, or as the pieces of a path.

    An error's message is a clause, which the caller completes with the text that was given.
    """
    num_layers = stack.num_layers
    if not isinstance(text, str):
        raise InputError(f"expected text, one of {_FORMS}")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"it is over the limit of {MAX_CHARACTERS:,} characters")
    text = text.strip().lower()
    if not text:
        raise InputError("it is empty; the plain model is 'none'")
    if "@learned" in text:
        raise InputError("learned scales have no notation; give the .json file that holds them")
    if "@update" in text:
        raise InputError("an update rule has no notation; give its function to with_update")
    if "@hook" in text:
        raise InputError("a hook has no notation; give its function to with_hook")
    if "@" in text and text.startswith(("path:", "none")):
        raise InputError("an @ option follows a span, and cannot follow path: or none")
    if text == "none":
        return Form()

    if text.startswith("path:"):
        parts = text.removeprefix("path:").split(",")
        pieces = [_parse_piece(part.strip(), num_layers) for part in parts]
        check_steps(sum(map(len, pieces)))
        return Form(pieces=joined_ranges(pieces))

    spans = [_parse_span(part.strip(), stack) for part in text.split("+")]
    spans.sort(key=lambda span: span.layers.start)
    for first, second in pairwise(spans):
        if second.layers.start < first.layers.stop:
            raise InputError(f"{first} and {second} overlap; use path: for such an order")
    check_steps(num_layers + sum(span.extra_steps for span in spans))
    _check_contrast(spans)
    return Form(tuple(spans))


def _check_contrast(spans: list[Span]) -> None:
    if any(span.options.weigh == "margin" and not span.options.contrast for span in spans):
        raise InputError(
            "@weigh=margin weighs a contrast, so its span needs one, as in @contrast=1"
        )
    contrasted = [span for span in spans if span.options.contrast]
    if sum(len(span.units) for span in contrasted) > 1:
        raise InputError("@contrast is for one unit of a schedule, such as one block: with no /")
    if contrasted and any(span.options.on == "prompt" for span in spans):
        raise InputError("@contrast compares a reply's passes, so it cannot go with @on=prompt")
    if any(span.kind == "own" and span.passes == 1 for span in contrasted):
        raise InputError("@contrast needs two or more passes of a model's own loop")


def _parse_span(text: str, stack: Stack) -> Span:
    text, *options = text.split("@")
    kind = text.partition(":")[0]
    match = _SPANS[kind].fullmatch(text) if kind in _SPANS else None
    if match is None:
        if kind in _SPANS and _SPANS[kind].fullmatch(text + "x2"):
            raise InputError(f"the number of passes is missing, as in {text}x2")
        raise InputError(f"cannot read {quote(text)}; the forms are {_FORMS}")
    parts = match.groupdict()
    if kind != "own":
        layers = _layers(parts.get("start", "0"), parts.get("stop", "100%"), stack.num_layers)
    elif stack.own_loop is not None:
        layers = range(stack.own_loop.start, stack.own_loop.stop)
    else:
        raise InputError(
            "own: is for a model that loops by design, such as Ouro or Dory. From Python, give "
            "Schedule.parse that model's config in place of its depth"
        )
    spacing = int(parts.get("every") or (1 if kind == "layer" else len(layers)))
    passes = int(parts["passes"])
    if spacing == 0:
        raise InputError(f"the {'stride' if kind == 'layer' else 'block size'} must be at least 1")
    if passes == 0:
        raise InputError("x0 would run no pass; x1 is the plain model, and path: skips layers")
    numbered = [f"step=1/{passes}" if option == "step=1/r" else option for option in options]
    follows = numbered != options
    own_pass = stack.own_pass if kind == "own" else ()
    every = min(spacing, len(layers))
    return Span(kind, layers, every, passes, _parse_options(numbered), follows, own_pass)


def _parse_options(options: list[str]) -> SpanOptions:
    values: dict[str, Any] = {}
    for option in options:
        name, _, text = option.partition("=")
        if name in values:
            raise InputError(f"@{name} is given twice")
        if text in _WORDS.get(name, ()):
            values[name] = text
        elif name in _LARGEST and _VALUE.fullmatch(text):
            values[name] = Fraction(text)
            if values[name] > _LARGEST[name]:
                raise InputError(f"@{name} must be from 0 to {_LARGEST[name]:,}")
        else:
            numbers = ", ".join(f"@{known}=N" for known in _LARGEST)
            words = ", ".join(f"@{known}={'|'.join(_WORDS[known])}" for known in _WORDS)
            raise InputError(
                f"cannot read the option {quote('@' + option)}; a span's options are {numbers}, "
                f"{words} and @step=1/r, where N is a number such as 0.25 or 1/6"
            )
    return SpanOptions(**values)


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


def check_steps(steps: int) -> None:
    if steps > MAX_STEPS:
        raise InputError(f"it has {steps:,} steps, over the limit of {MAX_STEPS:,}")


def joined_ranges(pieces: Iterable[range]) -> tuple[range, ...]:
    """The same layers in the fewest ranges, so that equal paths have equal text."""
    joined: list[range] = []
    for piece in pieces:
        if joined and joined[-1].stop == piece.start:
            joined[-1] = range(joined[-1].start, piece.stop)
        else:
            joined.append(piece)
    return tuple(joined)
