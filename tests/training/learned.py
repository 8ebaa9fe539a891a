"""Schedules with random learned weights, and the same in PyTorch's copied layers."""

from dataclasses import replace

import numpy as np
import torch

from jaxloop import Schedule
from jaxloop.training.recipe import Learning
from jaxloop.training.starting_weights import layers_by_kind, starting_weights
from tests import reference

LOOP = "block:2:5x2"


def untrained(kinds, model, text=LOOP, layers=None, **options):
    loop = Schedule.parse(text, model.config)
    layers = layers or layers_by_kind(Learning.of(kinds, **options), loop)
    return loop.with_weights(*starting_weights(model, layers, loop, 3, [0]))


def trained(*arguments, **options):
    """With noise on the weights that a training starts from."""
    schedule, random = untrained(*arguments, **options), np.random.default_rng(1)

    def noisy(weights):
        size = 0.02 if weights.kind == "layers" else 0.1
        arrays = weights.arrays.items()
        return {name: x + size * random.standard_normal(x.shape, "f4") for name, x in arrays}

    return schedule.with_weights(*(replace(own, arrays=noisy(own)) for own in schedule.weights))


def in_torch(folder, schedule, path, *, maps=(), injections=(), detached_at=None):
    """Copied layers, which share the tensors that are returned, by kind.

    `maps` has each step and its row. `injections` has a unit's first step and then its later ones.
    """
    theirs = reference.load(folder, path)
    layers = theirs.model.layers
    own = {
        weights.kind: {n: torch.tensor(x, requires_grad=True) for n, x in weights.arrays.items()}
        for weights in schedule.weights
    }

    def before(step, change):
        layers[step].register_forward_pre_hook(lambda _, inputs: (change(inputs[0]), *inputs[1:]))

    def add_lora(step, arrays, row):
        for name in {name[:-2] for name in arrays}:

            def hook(_, inputs, output, name=name):
                return output + inputs[0] @ arrays[f"{name}.A"][row].T @ arrays[f"{name}.B"][row].T

            layers[step].get_submodule(name).register_forward_hook(hook)

    def set_whole(step, arrays, row):
        for name, array in arrays.items():
            module, _, attribute = name.rpartition(".")
            delattr(layers[step].get_submodule(module), attribute)
            setattr(layers[step].get_submodule(module), attribute, array[row])

    def add_injection(row, first_step, *later_steps):
        kept = {}

        def injected(x):
            gate, down, up = (own["inject"][name][row] for name in ("gate", "A", "B"))
            first = kept["input"]
            return first + gate * (x - first) + torch.cat([x, first], -1) @ down.T @ up.T

        before(first_step, lambda x: kept.update(input=x) or x)
        for step in later_steps:
            before(step, injected)

    def add_map(step, row):
        def mapped(x):
            s, down, up = (own["map"][name][row] for name in "sAB")
            rms = x.square().mean(-1, keepdim=True).sqrt()
            return s * x + rms * ((x / rms) @ down.T @ up.T)

        before(step, mapped)

    if detached_at is not None:
        before(detached_at, torch.Tensor.detach)
    for row, steps in enumerate(injections):
        add_injection(row, *steps)
    for step, row in maps:
        add_map(step, row)
    for weights in schedule.weights:
        for step, layer in enumerate(path):
            if layer in weights.layers and weights.kind in ("lora", "pass-lora", "layers"):
                row, count = weights.layers.index(layer), len(weights.layers)
                if weights.kind == "pass-lora":
                    row += count * min(list(path[:step]).count(layer), weights.rows // count - 1)
                (set_whole if weights.kind == "layers" else add_lora)(step, own[weights.kind], row)
    return theirs, own
