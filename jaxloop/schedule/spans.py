"""A schedule as it is written, and the steps and canonical text that follow from that."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import groupby
from typing import Annotated, Literal, NamedTuple

from jaxloop.schedule.learned import INJECT, MAP, PASS_LORA, WEIGHT_KINDS, LearnedWeights
from jaxloop.schedule.steps import FIRST_PASS, LATER_PASS, Step


class SpanOptions(NamedTuple):
    """What may follow a span, as in `@step=1/4`. Each default changes nothing.

    The parser reads the annotations: a number from 0 to the limit beside it, or one of some words.
    """

    step: Annotated[Fraction, 100] = Fraction(1)
    anchor: Annotated[Fraction, 1] = Fraction(0)
    scale: Annotated[Fraction, 100] = Fraction(1)
    halt: Annotated[Fraction, 10**9] = Fraction(0)
    on: Literal["all", "prompt"] = "all"  # the tokens that loop
    cache: Literal["each", "first"] = "each"  # the passes that make keys and values
    route: Literal["each", "first"] = "each"  # the passes that choose experts
    contrast: Annotated[Fraction, 10] = Fraction(0)
    weigh: Literal["even", "margin"] = "even"  # how a token's contrast is weighed

    @property
    def given(self) -> dict[str, object]:
        """The options that differ from their defaults."""
        defaults = self._field_defaults
        return {name: value for name, value in self._asdict().items() if value != defaults[name]}

    def has_any_but(self, *names: str) -> bool:
        return bool(self.given.keys() - set(names))

    def __str__(self) -> str:
        return "".join(f"@{name}={_text(value)}" for name, value in self.given.items())


@dataclass(frozen=True)
class Span:
    """A stretch of layers, cut into units that each run `passes` times before the next."""

    kind: str  # layer, block, model or own
    layers: range
    every: int  # the distance from one unit's first layer to the next unit's
    passes: int
    options: SpanOptions
    step_follows: bool = field(default=False, compare=False)  # whether it was given as @step=1/r
    own_pass: tuple[int, ...] = ()  # for `own`: the layers of a pass, which may repeat some

    @property
    def units(self) -> list[range]:
        size = 1 if self.kind == "layer" else self.every
        offsets = range(0, len(self.layers), self.every)
        return [self.layers[offset : offset + size] for offset in offsets]

    def pass_through(self, unit: range) -> Sequence[int]:
        return self.own_pass or unit

    @property
    def extra_steps(self) -> int:
        return sum(len(self.pass_through(unit)) * self.passes - len(unit) for unit in self.units)

    def with_passes(self, passes: int) -> "Span":
        options = self.options
        if self.step_follows:
            options = options._replace(step=Fraction(1, passes))
        if passes == 1:  # where @contrast would mean something else
            options = options._replace(contrast=Fraction(0), weigh="even")
        return replace(self, passes=passes, options=options)

    def steps(self, unit: range, *, custom_rule: bool, counts_passes: bool) -> Iterator[Step]:
        """All the passes through one of its units, with no slots yet."""
        options, layers = self.options, self.pass_through(unit)
        within_a_step, after_the_path = ("scale", "cache", "route"), ("contrast", "weigh")
        updates = custom_rule or options.has_any_but(*within_a_step, *after_the_path)
        for index in range(self.passes):
            is_later = index > 0
            scale = float(options.scale) if is_later else 1.0
            steps = [
                Step(
                    layer,
                    scales=(scale, scale),
                    reuses_kv=is_later and options.cache == "first",
                    reuses_routing=is_later and options.route == "first",
                    pass_index=index if updates or counts_passes else 0,
                    on_prompt=options.on == "prompt",
                )
                for layer in layers
            ]
            if updates or self.kind == "own":
                steps[0] = steps[0]._replace(starts_pass=LATER_PASS if is_later else FIRST_PASS)
            if updates:
                steps[-1] = steps[-1]._replace(
                    ends_pass=True,
                    step_size=float(options.step),
                    halt=float(options.halt) if is_later else 0.0,
                    anchor=float(options.anchor) if index == self.passes - 1 else 0.0,
                )
            yield from steps

    @property
    def family(self) -> str:
        """Its text at any number of passes, r."""
        if self.step_follows:
            return f"{self._layers_text}xr@step=1/r{self.options._replace(step=Fraction(1))}"
        return f"{self._layers_text}xr{self.options}"

    def __str__(self) -> str:
        return f"{self._layers_text}x{self.passes}{self.options}"

    @property
    def _layers_text(self) -> str:
        if self.kind in ("model", "own"):
            return f"{self.kind}:"
        mark, default = (":", 1) if self.kind == "layer" else ("/", len(self.layers))
        spacing = "" if self.every == default else f"{mark}{self.every}"
        bounds = f"{self.layers.start}:{self.layers.stop}"
        return f"{self.kind}:{bounds}{spacing}"


class Unit(NamedTuple):
    """Where one unit's passes lie in the path."""

    span: Span
    start: int  # the index of its first step
    size: int  # the steps of a pass

    def after(self, passes: int) -> int:
        """The index of the step that follows so many passes."""
        return self.start + passes * self.size

    @property
    def stop(self) -> int:
        return self.after(self.span.passes)


class Form(NamedTuple):
    """A parsed schedule: its spans, or the ranges of a `path:`. With neither, the plain model."""

    spans: tuple[Span, ...] = ()
    pieces: tuple[range, ...] = ()

    def steps(self, num_layers: int, **needs: bool) -> Iterator[Step]:
        """The path's steps. `needs` are the options of `Span.steps`."""
        if self.pieces:
            yield from (Step(layer) for piece in self.pieces for layer in piece)
            return
        reached = 0
        for span in self.spans:
            for unit in span.units:
                yield from map(Step, range(reached, unit.start))
                yield from span.steps(unit, **needs)
                reached = unit.stop
        yield from map(Step, range(reached, num_layers))

    def units(self) -> Iterator[Unit]:
        extra = 0  # the steps that the repeats so far have added
        for span in self.spans:
            for unit in span.units:
                size = len(span.pass_through(unit))
                yield Unit(span, unit.start + extra, size)
                extra += size * span.passes - len(unit)

    def entries(self) -> Iterator[tuple[int, bool]]:
        """Each step that begins a span or a later pass: its index, and True for a later pass."""
        for span, units in groupby(self.units(), lambda unit: unit.span):
            for number, unit in enumerate(units):
                if number == 0:
                    yield unit.start, False
                yield from ((unit.after(passes), True) for passes in range(1, span.passes))

    def __str__(self) -> str:
        if self.pieces:
            return "path:" + ",".join(map(range_text, self.pieces))
        return "+".join(map(str, self.spans)) or "none"


def range_text(layers: range) -> str:
    return f"{layers.start}:{layers.stop}" if len(layers) > 1 else str(layers.start)


def _text(value: object) -> str:
    """An option's value as text. A number is a decimal where one is exact, and else a fraction."""
    if not isinstance(value, Fraction):
        return str(value)
    digits = value * 10**100
    if digits.denominator != 1:
        return str(value)
    whole, part = divmod(int(digits), 10**100)
    return f"{whole}.{part:0100}".rstrip("0").rstrip(".")


def with_rows(steps: Sequence[Step], weights: LearnedWeights, form: Form) -> Iterator[Step]:
    """The steps of `form`, each with its row of these weights."""
    place = WEIGHT_KINDS.index(weights.kind)
    row_of_layer = {layer: row for row, layer in enumerate(weights.layers, 1)}
    entries = dict(form.entries())
    pass_starts = {
        unit.after(passes): LATER_PASS if passes else FIRST_PASS
        for unit in form.units()
        for passes in range(unit.span.passes)
    }
    earlier_runs: Counter[int] = Counter()  # of each layer
    for index, step in enumerate(steps):
        row = row_of_layer.get(step.layer, 0)
        if weights.kind == MAP and not weights.layers:
            row = 0 if index not in entries else 2 if entries[index] else 1
        elif weights.kind == PASS_LORA and row:
            last_pass = weights.rows // len(weights.layers) - 1
            row += min(earlier_runs[step.layer], last_pass) * len(weights.layers)
        elif weights.kind == INJECT and row:
            step = step._replace(starts_pass=pass_starts.get(index, 0))
            row = row if step.starts_pass == LATER_PASS else 0
        earlier_runs[step.layer] += 1
        yield step._replace(learned=(*step.learned[:place], row, *step.learned[place + 1 :]))
