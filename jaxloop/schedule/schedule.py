"""A schedule: the steps that a model runs, from text or from a schedule file."""

from __future__ import annotations

import hashlib
import json
import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxloop.errors import InputError, quote, require_integer
from jaxloop.schedule import notation
from jaxloop.schedule.file import FittedOn, ScheduleFile
from jaxloop.schedule.learned import INJECT, MAP, WEIGHT_KINDS, LearnedWeights
from jaxloop.schedule.notation import MAX_STEPS
from jaxloop.schedule.spans import Form, Span, SpanOptions, Unit, with_rows
from jaxloop.schedule.stack import HasStack, Stack
from jaxloop.schedule.steps import Step, for_replies, with_slots
from jaxloop.schedule.update_rule import HookFn, InitFn, UpdateFn, UpdateRule
from jaxloop.utils.files import local_path

logger = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Schedule:
    """The order in which a model of `num_layers` layers runs them. Make one with `parse`.

    It is immutable and hashable, and its `str` is its canonical text.

    Attributes:
        path: The layer that each step runs.
        confirmed: Whether the search that wrote its file confirmed it; None if no search did.
        fitted_on: That search's model and items. No comparison counts those items.

    Example:
        >>> Schedule.parse("block:1:3x2", num_layers=4).path
        (0, 1, 2, 1, 2, 3)
    """

    stack: Stack
    _form: Form
    learned: tuple[tuple[float, float], ...] = ()  # each step's two scales, in place of `@scale`
    confirmed: bool | None = field(default=None, compare=False)
    rule: UpdateRule | None = None  # in place of @step and @anchor
    fitted_on: FittedOn | None = field(default=None, compare=False)
    file: str | None = field(default=None, compare=False)  # its folder and name, for a report
    weights: tuple[LearnedWeights, ...] = ()  # those trained through it, one of each kind
    hook: UpdateRule | None = None

    @classmethod
    def parse(
        cls, text: str | os.PathLike[str] | Schedule | None, num_layers: int | HasStack
    ) -> Schedule:
        """Read a schedule for a model of this depth.

        Args:
            text: The notation, the path of a `.json` schedule file, a Schedule to check against
                the depth, or None for the plain model.
            num_layers: The model's depth, as in `model.config.num_layers`. A model that loops by
                design needs `model.config` itself.

        Returns:
            The schedule. A bad one raises an `InputError` that names the cause.

        Example:
            >>> str(Schedule.parse("layer:25%:50%x2@step=1/2", num_layers=8))
            'layer:2:4x2@step=0.5'
        """
        stack = getattr(num_layers, "stack", None)
        if stack is None:
            stack = Stack(require_integer("num_layers", num_layers, most=MAX_STEPS))
        if text is None:
            return cls(stack, Form())
        try:
            if isinstance(text, Schedule):
                _require_depth(text.num_layers, stack)
                schedule = text._for(stack) if hasattr(num_layers, "stack") else text
            elif isinstance(text, os.PathLike) or str(text).lower().endswith(".json"):
                schedule = _read(local_path(text), stack)
            else:
                schedule = cls(stack, notation.parse(text, stack))
            schedule._require_a_meaning()
            return schedule
        except InputError as problem:
            shown = quote(os.fspath(text) if isinstance(text, os.PathLike) else text)
            raise InputError(f"Bad schedule {shown}: {str(problem).rstrip('.')}.") from None

    def _for(self, stack: Stack) -> Schedule:
        """This schedule on `stack`. It may have been parsed for a bare depth, or another model."""
        if stack == self.stack:
            return self
        if stack.own_loop != self.stack.own_loop and (self.stack.own_loop or self.learned):
            raise InputError("it was made for a model with another loop of its own")
        return replace(self, stack=stack)

    def _require_a_meaning(self) -> None:
        """Refuse a schedule that has no meaning for its model's kind of layers or loop."""
        spans = self._form.spans
        if self.stack.own_loop and (self._form.pieces or any(span.kind != "own" for span in spans)):
            raise InputError(
                "this model loops by design, and only its own loop can vary. Use a schedule such "
                f"as {self.stack.default_loop}, or --passes with no --loop"
            )
        for span in spans:
            if span.options.cache != "first":
                continue
            if len(set(span.own_pass)) < len(span.own_pass):
                raise InputError(
                    "@cache=first reuses a layer's keys and values from the first pass, and this "
                    "model's pass runs a layer several times"
                )
            layers = {layer for unit in span.units for layer in unit}
            if recurrent := layers.intersection(self.stack.recurrent_layers):
                raise InputError(
                    f"@cache=first reuses keys and values, and layer {min(recurrent)} has linear "
                    "attention, which keeps none"
                )

    @property
    def num_layers(self) -> int:
        return self.stack.num_layers

    @cached_property
    def _whole_form(self) -> Form:
        """Its form, in which a model's own loop is always a span."""
        own_loop = self.stack.own_loop
        if own_loop is None or self._form.spans:
            return self._form
        return notation.parse(f"own:x{own_loop.passes}", self.stack)

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        """The steps that a prompt's token runs: those of the path, and then any of a branch."""
        needs = {"custom_rule": self.rule is not None, "counts_passes": self.hook is not None}
        steps = list(self._whole_form.steps(self.num_layers, **needs))
        if recurrent := set(self.stack.recurrent_layers):
            steps = [step._replace(is_recurrent=step.layer in recurrent) for step in steps]
        for index, scales in enumerate(self.learned):
            steps[index] = steps[index]._replace(scales=scales)
        for weights in self.weights:
            steps = list(with_rows(steps, weights, self._form))
        branch = []
        if unit := self.contrasted:
            branch = [step._replace(in_branch=True) for step in steps[unit.stop :]]
            # A unit of one pass is skipped. At the start of the path, that leaves the embeddings.
            if read_out := unit.after(1 if unit.span.passes > 1 else 0):
                steps[read_out - 1] = steps[read_out - 1]._replace(is_read_out=True)
        if self.hook:
            steps = [step._replace(hooked=place) for place, step in enumerate(steps, 1)]
        return tuple(with_slots(steps + branch))

    @property
    def contrasted(self) -> Unit | None:
        """The unit that has `@contrast`, if any does."""
        return next((unit for unit in self._form.units() if unit.span.options.contrast), None)

    @property
    def contrast_controls(self) -> list[Schedule]:
        """For a loop with `@contrast` on an ordinary model: that contrast with nothing repeated."""
        if (unit := self.contrasted) is None or self.stack.own_loop or not self.repeated_layers:
            return []
        layers, options = unit.span.units[0], unit.span.options
        spans = (
            Span("block", layers, len(layers), 1, SpanOptions(contrast=weight, weigh=options.weigh))
            for weight in (options.contrast / 4, options.contrast / 2, options.contrast)
        )
        return [Schedule(self.stack, Form((span,))) for span in spans]

    @property
    def repeated_unit(self) -> Unit | None:
        """The one unit that is repeated, or else its only unit. None if there are none or more."""
        units = list(self._whole_form.units())
        units = [unit for unit in units if unit.span.passes > 1] or units
        return units[0] if len(units) == 1 else None

    @property
    def units(self) -> list[Unit]:
        """The units of its spans, in order."""
        return list(self._form.units())

    @cached_property
    def reply_steps(self) -> tuple[Step, ...]:
        """The steps that a reply's token runs, which are fewer under `@on=prompt`."""
        return tuple(for_replies(self.steps, has_own_loop=self.stack.own_loop is not None))

    @cached_property
    def path(self) -> tuple[int, ...]:
        return tuple(step.layer for step in self.steps if not step.in_branch)

    @property
    def repeated_layers(self) -> tuple[int, ...]:
        return tuple(sorted(layer for layer, runs in Counter(self.path).items() if runs > 1))

    @property
    def passes(self) -> int | None:
        """The passes of its spans, or else the model's own. None for a path, or if spans differ."""
        plain = self.stack.own_loop.passes if self.stack.own_loop else 1
        counts = {span.passes for span in self._form.spans} or {plain}
        return counts.pop() if len(counts) == 1 and not self._form.pieces else None

    @property
    def halting_units(self) -> int:
        return sum(len(span.units) for span in self._form.spans if span.options.halt)

    @property
    def is_plain(self) -> bool:
        return self.steps == Schedule(self.stack, Form()).steps and not self.contrasted

    @property
    def reuses_routing(self) -> bool:
        return any(step.reuses_routing for step in self.steps)

    @property
    def scaled(self) -> bool:
        return any(step.scales != (1, 1) for step in self.steps)

    @property
    def exportable(self) -> bool:
        """Whether copies of layers, with scales folded into their weights, compute the same."""
        combines = any(
            step.ends_pass or step.reuses_kv or step.reuses_routing for step in self.steps
        )
        if combines or self.hook or self.contrasted:
            return False
        return not any(weights.kind in (MAP, INJECT) for weights in self.weights)

    @property
    def family(self) -> str:
        """The text that it shares with its `with_passes` forms, as in `block:1:3xr`."""
        spans = "+".join(span.family for span in self._form.spans)
        return str(self).replace(str(self._form), spans or str(self._form), 1)

    def with_passes(self, passes: int) -> Schedule:
        """Give every span this many passes. Options stay as written, and `@step=1/r` follows.

        Args:
            passes: The total for each span, so 1 repeats nothing.

        Returns:
            A new schedule. One with no span, or with learned scales, is refused.

        Example:
            >>> str(Schedule.parse("block:1:3x2@step=1/r", 4).with_passes(4))
            'block:1:3x4@step=0.25'
        """
        passes = require_integer("The number of passes", passes, most=MAX_STEPS)
        if self.learned or not self._form.spans:
            cause = "its learned scales are for these steps" if self.learned else "it has no span"
            raise InputError(
                f"The passes of {self.file or self} cannot vary, because {cause}. Give a loop such "
                "as block:13:17x2."
            )
        spans = tuple(span.with_passes(passes) for span in self._form.spans)
        try:
            notation.check_steps(self.num_layers + sum(span.extra_steps for span in spans))
        except InputError as problem:
            raise InputError(f"{self} cannot have {passes:,} passes: {problem}.") from None
        if spans == self._form.spans:
            return self
        return replace(self, _form=Form(spans), confirmed=None)

    def with_scales(self, scales: Iterable[Iterable[Any]]) -> Schedule:
        """Multiply the outputs of attention and the MLP at each step, in place of any `@scale`.

        Args:
            scales: A pair of numbers for each step of `path`: attention's scale, and the MLP's.
                For a gradient with respect to them, call `model(..., scales=)` instead.

        Returns:
            A new schedule, whose text ends in a hash of the scales.

        Example:
            >>> half = Schedule.parse("model:x2", 1).with_scales([(1, 1), (0.5, 0.5)])
            >>> half.learned
            ((1.0, 1.0), (0.5, 0.5))
        """
        try:
            pairs = tuple((float(attention), float(mlp)) for attention, mlp in scales)
        except (TypeError, ValueError, OverflowError):
            pairs = ()
        is_finite = all(math.isfinite(scale) for pair in pairs for scale in pair)
        if len(pairs) != len(self.path) or not is_finite:
            raise InputError(
                f"The scales must be {len(self.path)} pairs of finite numbers. Under jax.grad or "
                "jax.jit, give them to the model instead: model(ids, schedule=..., scales=...)."
            )
        return replace(self, learned=pairs, confirmed=None, file=None)

    def with_weights(self, *all_weights: LearnedWeights) -> Schedule:
        if any(layer >= self.num_layers for weights in all_weights for layer in weights.layers):
            raise InputError(f"its weights are for a model of over {self.num_layers} layers")
        by_kind = {weights.kind: weights for weights in all_weights}
        if len(by_kind) < len(all_weights):
            raise InputError("it has two sets of weights of one kind")
        in_order = tuple(by_kind[kind] for kind in WEIGHT_KINDS if kind in by_kind)
        return replace(self, weights=in_order, confirmed=None, file=None)

    def require_its_model(self, fingerprints: Callable[[], Collection[str]]) -> None:
        """Refuse a model of these fingerprints, if the weights were trained on another."""
        for weights in self.weights:
            if weights.trained_on:
                weights.trained_on.require_among(fingerprints(), self.file or str(self))

    def with_update(self, fn: UpdateFn, *, init: InitFn | None = None) -> Schedule:
        """Replace the rule that follows every pass through a repeated unit, the last pass too.

        Args:
            fn: `fn(x, gx, carry, k)` returns the next `x` and the next carry. `x` is the pass's
                input and `gx` its output, both float32 [batch, time, hidden], and `k` is the
                pass's number from 0. JAX traces it, `k` included, and it must treat each token
                on its own, because decoding gives it one token at a time.
            init: Makes the carry, any pytree of arrays, from `x` at the start of each unit. By
                default the carry starts as zeros like `x`.

        Returns:
            A new schedule, whose text ends in the rule's name and a hash of its code and values.
            It cannot be saved or exported. A schedule with `@step` or `@anchor` is refused.

        Example:
            >>> def momentum(x, gx, velocity, k):
            ...     velocity = 0.5 * velocity + (gx - x)
            ...     return x + velocity / 3, velocity
            >>> Schedule.parse("block:1:3x3", 4).with_update(momentum).path
            (0, 1, 2, 1, 2, 1, 2, 3)
        """
        return self.with_rule(UpdateRule.of(fn, init))

    def with_rule(self, rule: UpdateRule) -> Schedule:
        """`with_update`, for a rule that already has its name."""
        if not self._form.spans:
            raise InputError(
                f"{self} has no span for an update rule to follow. Use one such as block:2:5x2."
            )
        if any({"step", "anchor"} & span.options.given.keys() for span in self._form.spans):
            raise InputError(
                f"An update rule takes the place of @step and @anchor. Remove them from {self}."
            )
        return replace(self, rule=rule, confirmed=None, file=None)

    def with_hook(self, fn: HookFn) -> Schedule:
        """Change the hidden state after every step, and after any update rule that follows it.

        Args:
            fn: `fn(x, at)` returns the new `x`, float32 [batch, time, hidden]. `at` has the traced
                `step`, which indexes `path`, `layer`, `pass_index`, and `position_ids` [batch,
                time]. It must treat each token on its own, so choose tokens with `jnp.where`.

        Returns:
            A new schedule, whose text ends in the hook's name and a hash of its code and values.
            It cannot be saved or exported. A hook that it had is replaced.

        Example:
            >>> def silence(x, at):
            ...     return jnp.where((at.step == 2) & (at.position_ids == 1)[..., None], 0, x)
            >>> hooked = Schedule.parse("block:1:3x2", model.config).with_hook(silence)
            >>> float(model.hidden_states([[1, 2, 3]], schedule=hooked)[3, 0, 1].max())
            0.0
        """
        return replace(self, hook=UpdateRule.of_hook(fn), confirmed=None, file=None)

    @property
    def has_code(self) -> bool:
        """Whether it has a user's function, which no file can hold."""
        return bool(self.rule or self.hook)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a schedule file, which `parse` and `--loop` read.

        Args:
            path: The file, whose name should end in `.json`. One that exists is replaced, and so
                are any learned weights that go beside it.

        Example:
            >>> Schedule.parse("model:x2", 8).save("twice.json")
            >>> str(Schedule.parse("twice.json", 8))
            'model:x2'
        """
        if self.has_code:
            raise InputError(
                f"{self} cannot be saved, because a file cannot hold its update rule or hook. Save "
                "it without that, and call with_update or with_hook after reading it."
            )
        stored = ScheduleFile(
            num_layers=self.num_layers,
            schedule=str(self._form),
            scales=self.learned or None,
            confirmed=self.confirmed,
            fitted_on=self.fitted_on,
            weights=self.weights,
        )
        stored.write(local_path(path))

    def __str__(self) -> str:
        text = str(self._form)
        if self.rule:
            text += f"@update={self.rule.name}"
        if self.hook:
            text += f"@hook={self.hook.name}"
        if self.learned or self.weights:
            learned = json.dumps(self.learned) + "".join(weights.digest for weights in self.weights)
            digest = hashlib.sha256(learned.encode()).hexdigest()
            text += f"@learned={digest[:8]}"
        return text

    def __repr__(self) -> str:
        return f"Schedule.parse({str(self)!r}, num_layers={self.num_layers})"


def _require_depth(num_layers: int, stack: Stack) -> None:
    if num_layers != stack.num_layers:
        raise InputError(f"it is for {num_layers} layers, not {stack.num_layers}")


def _read(path: Path, stack: Stack) -> Schedule:
    stored = ScheduleFile.read(path)
    _require_depth(stored.num_layers, stack)
    schedule = Schedule(stack, notation.parse(stored.schedule, stack))
    if stored.scales is not None:
        schedule = schedule.with_scales(stored.scales)
    schedule = schedule.with_weights(*stored.weights)
    if stored.confirmed is False:
        logger.warning(
            "The schedule in %s was not confirmed: it is not shown to give more right answers.",
            path,
        )
    file = f"{path.absolute().parent.name}/{path.name}"
    return replace(schedule, confirmed=stored.confirmed, fitted_on=stored.fitted_on, file=file)
