"""The weights at the start of a training, which change nothing that a layer computes."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from jaxloop.devices.hosts import to_host
from jaxloop.errors import InputError, quote
from jaxloop.model.block import Block
from jaxloop.model.decoder import Model
from jaxloop.model.layouts import abstract_layers
from jaxloop.model.parameters import arrays_of, parameters
from jaxloop.schedule import Schedule
from jaxloop.schedule.learned import INJECT, LAYERS, LORA, MAP, PASS_LORA, SCALES, LearnedWeights
from jaxloop.training.recipe import Learning

Arrays = dict[str, np.ndarray]


def layers_by_kind(learning: Learning, loop: Schedule) -> dict[str, tuple[int, ...]]:
    """The `layers` of each kind of weights. A loop that cannot learn them is refused."""
    name, repeated, kinds = quote(str(loop)), loop.repeated_layers, set(learning.kinds)
    if loop.weights:
        raise InputError(f"{name} already has learned weights. Train from the loop without them.")
    if not repeated and (needy := kinds & {PASS_LORA, MAP, INJECT}):
        raise InputError(f"--learn {min(needy)} needs a loop, and {name} repeats no layer.")
    if kinds & {MAP, INJECT} and str(loop).startswith("path:"):
        raise InputError("A map or inject stands between a span's passes, and a path: has no span.")
    if INJECT in kinds and loop.stack.own_loop:
        raise InputError(
            "A model that loops by design has its own way into a pass: leave out inject."
        )
    if learning.backprop_passes and loop.repeated_unit is None:
        raise InputError(
            f"--backprop-passes needs one repeated block, and {name} does not have that."
        )
    chosen = learning.trained_layers(loop.num_layers) or repeated or range(loop.num_layers)
    layers = {LORA: tuple(chosen), LAYERS: tuple(chosen), PASS_LORA: repeated, MAP: ()}
    layers[INJECT] = tuple(loop.path[unit.start] for unit in loop.units if unit.span.passes > 1)
    return {kind: layers[kind] for kind in learning.kinds if kind != SCALES}


def starting_weights(
    model: Model,
    layers: dict[str, tuple[int, ...]],
    loop: Schedule,
    rank: int,
    seed: Sequence[int],
    fused: Sequence[str] = (),
) -> list[LearnedWeights]:
    """Weights of each kind in `layers`. Of an abstract model, they have the right sizes.

    A LoRA leaves out experts and the `fused` projections, which PEFT knows by other names.
    """
    random = np.random.default_rng(seed)
    hidden = model.config.hidden_size

    def factors(prefix: str, rows: int, outputs: int, inputs: int) -> Arrays:
        down = random.standard_normal((rows, rank, inputs), np.float32) * inputs**-0.5
        return {f"{prefix}A": down, f"{prefix}B": np.zeros((rows, outputs, rank), np.float32)}

    def lora(of_rows: tuple[int, ...]) -> Arrays:
        arrays: Arrays = {}
        for parameter in parameters(model.config):
            _, *module, name = parameter.name.split(".")
            is_projection = name == "weight" and len(module) == 2 and module[1].endswith("_proj")
            has_it = np.isin(of_rows, parameter.layers)[:, None, None]
            if is_projection and module[1] not in fused and has_it.any():
                pair = factors(f"{'.'.join(module)}.", len(of_rows), *parameter.tensor_shape)
                arrays |= {key: np.where(has_it, factor, 0) for key, factor in pair.items()}
        return arrays

    def arrays(kind: str, its_layers: tuple[int, ...]) -> Arrays:
        if kind == MAP:
            return factors("", 2, hidden, hidden) | {"s": np.ones(2, np.float32)}
        if kind == INJECT:
            gate = np.zeros((len(its_layers), hidden), np.float32)
            return factors("", len(gate), hidden, 2 * hidden) | {"gate": gate}
        if kind == PASS_LORA:
            return lora(its_layers * max(map(loop.path.count, its_layers)))
        return lora(its_layers) if kind == LORA else _whole(model, its_layers)

    return [LearnedWeights(kind, rows, arrays(kind, rows)) for kind, rows in layers.items()]


def _whole(model: Model, layers: tuple[int, ...]) -> Arrays:
    """These layers' own weights in float32, with zeros where a layer of a hybrid lacks one."""
    if model.quantize:
        raise InputError("--learn layers needs a model that is not quantised.")
    is_abstract = isinstance(jax.tree.leaves(model.layers)[0], jax.ShapeDtypeStruct)
    blocks = abstract_layers(model.layers, model.config.num_layers)
    whole: Arrays = {}
    for row, layer in enumerate(layers):
        block: Block = blocks[layer] if is_abstract else to_host(model.layer(layer))
        for name, array in arrays_of(block).items():
            if name != "layer_index":
                if name not in whole:
                    whole[name] = np.zeros((len(layers), *array.shape), np.float32)
                if not is_abstract:
                    whole[name][row] = array
    return whole


def with_learned(schedule: Schedule, learned: dict[str, Arrays]) -> Schedule:
    """The schedule with these scales and arrays, by kind, in the place of its own."""
    weights = (replace(own, arrays=learned[own.kind]) for own in schedule.weights)
    schedule = schedule.with_weights(*weights)
    return schedule.with_scales(learned[SCALES]) if SCALES in learned else schedule
