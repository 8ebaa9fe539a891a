"""The loops that a schedule can ask for: its spans' options, a hook, learned rules and contrast."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxloop.errors import InputError
from jaxloop.model.adaptation import Row, injected, mapped
from jaxloop.model.loop import At, Loop, branch, swapped
from jaxloop.model.step_table import StepTable
from jaxloop.schedule.learned import INJECT, MAP
from jaxloop.schedule.steps import FIRST_PASS, LATER_PASS
from jaxloop.schedule.update_rule import UpdateFn, UpdateRule

_TRACING_ERRORS = jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError


def loops_of(table: StepTable) -> dict[str, Loop]:
    """The loops that a table uses, from the outermost: the first before a step, the last after."""
    is_used = {
        Contrast: table.contrast is not None,
        Hook: table.hook is not None,
        PassUpdate: table.uses("ends_pass"),
        Injection: INJECT in table.kinds,
        Maps: MAP in table.weights,
    }
    return {kind.__name__: kind() for kind, used in is_used.items() if used}


class UpdateState(NamedTuple):
    """What a unit remembers from pass to pass. A field that the schedule never needs is None."""

    x: jax.Array  # the input of the current pass
    rule_carry: Any = None  # the pytree of a user's update rule
    first_output: Any = None  # g(x0), for @anchor
    halted: Any = None  # bool [batch, time], for @halt
    extra_passes: Any = None  # int32 [batch, time]: passes after the first, in all units


class PassUpdate(Loop):
    """The update rule after each pass, which is `@step` or the user's, and then the options."""

    def start(self, x: jax.Array, table: StepTable) -> UpdateState:
        state = UpdateState(x)
        if table.rule is not None:
            rule_carry = jax.tree.map(jnp.asarray, (table.rule.init or jnp.zeros_like)(x))
            state = state._replace(rule_carry=rule_carry)
        if table.uses("anchor"):
            state = state._replace(first_output=x)
        if table.uses("halt"):
            by_token = jnp.zeros(x.shape[:2], jnp.int32)
            state = state._replace(halted=by_token.astype(bool), extra_passes=by_token)
        return state

    def before(self, x: jax.Array, state: UpdateState, at: At) -> tuple[jax.Array, UpdateState]:
        def restarted() -> UpdateState:
            return self.start(x, at.table)._replace(extra_passes=state.extra_passes)

        def carried_on() -> UpdateState:
            return state._replace(x=jnp.where(at.step.starts_pass == LATER_PASS, x, state.x))

        return x, branch(at.step.starts_pass == FIRST_PASS, restarted, carried_on)

    def after(self, x: jax.Array, state: UpdateState, at: At) -> tuple[jax.Array, UpdateState]:
        return branch(at.step.ends_pass, lambda: self._updated(x, state, at), lambda: (x, state))

    @staticmethod
    def _updated(gx: jax.Array, state: UpdateState, at: At) -> tuple[jax.Array, UpdateState]:
        """The next `x` and state, from a pass's output `gx`."""
        x, step, k = state.x, at.step, jnp.asarray(at.step.pass_index, jnp.int32)
        rule = _damped(step.step_size) if at.table.rule is None else checked_rule(at.table.rule)
        new_x, rule_carry = rule(x, gx, state.rule_carry, k)
        state = state._replace(rule_carry=rule_carry)

        # An option that changes the update goes here. Those below decide which update is kept.
        if at.table.uses("halt"):
            counts = (step.halt > 0) & ~state.halted & ~jnp.logical_or(at.runs_once, step.in_branch)
            new_x = jnp.where(state.halted[..., None], x, new_x)
            moved = jnp.linalg.norm(new_x - x, axis=-1)
            halted = state.halted | (moved < step.halt * jnp.linalg.norm(x, axis=-1))
            state = state._replace(halted=halted, extra_passes=state.extra_passes + counts)

        if at.table.uses("anchor"):
            state = state._replace(first_output=jnp.where(k == 0, gx, state.first_output))
            new_x = _toward(new_x, state.first_output, step.anchor)

        # This stays last. Decoding skips the later passes, so nothing may change such a token.
        if at.table.uses("on_prompt"):
            new_x = jnp.where(at.runs_once[..., None], jnp.where(k == 0, gx, x), new_x)
        return new_x, state


class HookAt(NamedTuple):
    """What a hook knows of the step that has just run. Every field is traced."""

    step: jax.Array  # its index in `schedule.path`
    layer: jax.Array
    pass_index: jax.Array  # from 0, and 0 outside a unit
    position_ids: jax.Array  # int32, in the shape of `x[..., 0]`


class Hook(Loop):
    """The user's function, after every step of the path that a token takes."""

    def after(self, x: jax.Array, state: None, at: At) -> tuple[jax.Array, None]:
        step = at.step
        assert at.table.hook is not None
        numbers = map(jnp.int32, (step.hooked - 1, step.layer, step.pass_index))
        new_x = checked_hook(at.table.hook, x, HookAt(*numbers, at.position_ids))  # type: ignore[call-arg]
        is_skipped = at.runs_once & (step.pass_index > 0)
        return jnp.where(((step.hooked > 0) & ~is_skipped)[..., None], new_x, x), state


class Maps(Loop):
    """A learned map of the state, before each step that has one."""

    def before(self, x: jax.Array, state: None, at: At) -> tuple[jax.Array, None]:
        return mapped(Row.of(at.table.weights, MAP, at.step), x), state


class Injection(Loop):
    """Makes each later pass's input from the state and the unit's own input, which it keeps."""

    def start(self, x: jax.Array, table: StepTable) -> jax.Array:
        return x

    def before(self, x: jax.Array, state: jax.Array, at: At) -> tuple[jax.Array, jax.Array]:
        state = jnp.where(at.step.starts_pass == FIRST_PASS, x, state)
        if INJECT in at.table.weights:
            x = injected(Row.of(at.table.weights, INJECT, at.step), x, state)
        return x, state


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Early:
    """The state of the readout that the logits are contrasted with, and how."""

    hidden: jax.Array
    weight: jax.Array
    by_margin: bool = field(metadata={"static": True})


class Contrast(Loop):
    """Keeps the state after a unit's first pass, and takes that through the branch's steps."""

    def start(self, x: jax.Array, table: StepTable) -> Early:
        return Early(x, jnp.float32(table.contrast), table.by_margin)

    def before(self, x: jax.Array, state: Early, at: At) -> tuple[jax.Array, Early]:
        x, kept = swapped(at.step.in_branch, x, state.hidden)
        return x, replace(state, hidden=kept)

    def after(self, x: jax.Array, state: Early, at: At) -> tuple[jax.Array, Early]:
        x, kept = swapped(at.step.in_branch, x, state.hidden)
        return x, replace(state, hidden=jnp.where(at.step.is_read_out, x, kept))


def _damped(step_size: ArrayLike) -> UpdateFn:
    """The built-in update rule, `@step`: an Euler step from `x` toward `gx`."""
    return lambda x, gx, carry, k: (_toward(x, gx, step_size), carry)


def _toward(start: jax.Array, end: jax.Array, share: ArrayLike) -> jax.Array:
    """Linear interpolation that is exact at 0 and 1, even if the other end has overflowed."""
    return jnp.where(share == 1, end, jnp.where(share == 0, start, start + share * (end - start)))


def checked_rule(rule: UpdateRule) -> UpdateFn:
    """A user's rule, with a plain error where `lax.scan` would give an obscure one."""

    def shapes(tree: Any) -> Any:
        def described(array: Any) -> str:
            kind = "float" if jnp.issubdtype(jnp.result_type(array), jnp.floating) else "int"
            return f"{kind}{list(jnp.shape(array))}"

        return jax.tree.map(described, tree)

    def update(x: jax.Array, gx: jax.Array, carry: Any, k: jax.Array) -> tuple[jax.Array, Any]:
        assert rule.fn is not None
        try:
            result = rule.fn(x, gx, carry, k)
        except _TRACING_ERRORS as e:
            raise InputError(
                f"The update rule {rule.name} takes a traced value for a Python one. Its arguments "
                "are traced, k included: use jnp.where in place of `if`, and index JAX arrays."
            ) from e
        if shapes(result) != shapes((x, carry)):
            raise InputError(
                f"The update rule {rule.name} must return (x, carry) as {shapes((x, carry))}, not "
                f"{shapes(result)}. For a carry of another shape or type, give init=."
            )
        return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), result, (x, carry))  # type: ignore[no-any-return]

    return update


def checked_hook(hook: UpdateRule, x: jax.Array, at: HookAt) -> jax.Array:
    assert hook.fn is not None
    try:
        result = hook.fn(x, at)
    except _TRACING_ERRORS as error:
        raise InputError(
            f"The hook {hook.name} takes a traced value for a Python one. `x` and the fields of "
            "`at` are traced: use jnp.where in place of `if`, and index JAX arrays."
        ) from error
    if getattr(result, "shape", None) != x.shape:
        raise InputError(f"The hook {hook.name} must return x, in the shape that it was given.")
    return jnp.asarray(result, x.dtype)
