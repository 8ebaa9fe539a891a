"""A step: one execution of one layer, with all that the recurrence must know about it."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from jaxloop.schedule.learned import WEIGHT_KINDS

FIRST_PASS, LATER_PASS = 1, 2  # the values of `Step.starts_pass`


class Step(NamedTuple):
    """One execution of a layer. With the defaults, it runs as in the plain model.

    A *unit* is a layer or block that is repeated, and a *pass* is one run through it. The fields
    from `starts_pass` on are for the loops around the layer, and are set only if one needs them.
    """

    layer: int
    slot: int = 0  # where its keys and values lie in the KV cache, or else its recurrent state
    is_recurrent: bool = False  # whether its layer keeps a state, in place of keys and values
    scales: tuple[float, float] = (1.0, 1.0)  # of attention's output, and of the MLP's
    reuses_kv: bool = False  # a later pass under @cache=first
    reuses_routing: bool = False  # a later pass under @route=first
    # For each of `WEIGHT_KINDS`, its row of those learned weights, from 1; or 0 for none.
    learned: tuple[int, ...] = (0,) * len(WEIGHT_KINDS)

    starts_pass: int = 0  # FIRST_PASS or LATER_PASS
    ends_pass: bool = False  # so the update rule follows this step
    pass_index: int = 0
    on_prompt: bool = False  # its unit has @on=prompt
    step_size: float = 1.0  # @step, at the end of every pass
    halt: float = 0.0  # @halt, at the end of every pass but the first
    anchor: float = 0.0  # @anchor, at the end of the last pass
    hooked: int = 0  # if a hook follows it, its place in the path, from 1
    is_read_out: bool = False  # under @contrast, the branch starts from its result
    in_branch: bool = False  # it follows the path, and computes the readout to contrast with

    def row(self, kind: str) -> int:
        return self.learned[WEIGHT_KINDS.index(kind)]

    @property
    def prompt_only(self) -> bool:
        """Whether a reply's tokens skip it."""
        return self.on_prompt and self.pass_index > 0


# The fields that a reply's step keeps when its unit loops only on the prompt.
_NOT_OF_THE_UNIT = "layer", "slot", "scales", "learned", "hooked", "is_recurrent"


def with_slots(steps: Sequence[Step]) -> Iterator[Step]:
    """Give each step that makes keys and values a slot of its own, as a copied layer would have.

    The slots that only a prompt uses come last, so that the cache for decoding can leave them out.
    The slots of recurrent states are numbered apart.
    """
    makers = [
        index for index, step in enumerate(steps) if not (step.reuses_kv or step.is_recurrent)
    ]
    makers.sort(key=lambda index: steps[index].prompt_only)
    recurrent = [index for index, step in enumerate(steps) if step.is_recurrent]
    slots = {index: slot for slot, index in enumerate(makers)}
    slots |= {index: slot for slot, index in enumerate(recurrent)}
    slot_of_layer = {}  # a step that reuses keys and values takes its layer's latest slot
    for index, step in enumerate(steps):
        if index in slots:
            slot_of_layer[step.layer] = slots[index]
        yield step._replace(slot=slot_of_layer[step.layer])


def for_replies(steps: Sequence[Step], *, has_own_loop: bool) -> Iterator[Step]:
    """The steps that a reply's token runs: a unit with @on=prompt once, with no update after it."""
    for step in steps:
        if not step.prompt_only:
            kept = {name: getattr(step, name) for name in _NOT_OF_THE_UNIT}
            plain = Step(**kept, starts_pass=step.starts_pass if has_own_loop else 0)
            yield plain if step.on_prompt else step


def fork_step(plain: Sequence[Step], steps: Sequence[Step]) -> int:
    """How many of the first steps a schedule can take over from the plain model's pass.

    The plain model's keys and values are not kept, so it forks before any that it reuses.
    """
    reused = {step.slot for step in steps if step.reuses_kv}

    def is_shared(pair: tuple[Step, Step]) -> bool:
        usual, step = pair
        return usual == step and (step.is_recurrent or step.slot not in reused)

    return len(list(takewhile(is_shared, zip(plain, steps, strict=False))))


def count_slots(steps: Sequence[Step]) -> int:
    """The number of slots that these steps need in the KV cache, which is at least one."""
    return 1 + max((step.slot for step in steps if not step.is_recurrent), default=0)
