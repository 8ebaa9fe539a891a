"""The PyTorch reference. It shares no code with jaxloop, and is told paths, not schedules."""

import copy

import chex
import numpy as np
import torch
from transformers import AutoModelForCausalLM

TOLERANCE = 1e-4

# Every form of the notation on 8 layers, with its path written out by hand.
PATHS = {
    "none": [0, 1, 2, 3, 4, 5, 6, 7],
    "layer:2:4x1": [0, 1, 2, 3, 4, 5, 6, 7],
    "layer:2:4x3": [0, 1, 2, 2, 2, 3, 3, 3, 4, 5, 6, 7],
    "layer:2:7:2x2": [0, 1, 2, 2, 3, 4, 4, 5, 6, 6, 7],
    "block:2:5x2": [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 7],
    "block:1:6/2x2": [0, 1, 2, 1, 2, 3, 4, 3, 4, 5, 5, 6, 7],
    "model:x2": [0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7],
    "layer:1:2x2+block:4:6x2": [0, 1, 1, 2, 3, 4, 5, 4, 5, 6, 7],
    "path:0:3,5,5,4:8": [0, 1, 2, 5, 5, 4, 5, 6, 7],
}


def load(folder, path=None, dtype=torch.float32, **settings):
    """transformers' model, with its layers physically copied in the order of `path`."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **settings)
    if path is not None:
        layers = [copy.deepcopy(model.model.layers[index]) for index in path]
        for position, layer in enumerate(layers):
            layer.self_attn.layer_idx = position
        model.model.layers = torch.nn.ModuleList(layers)
        model.config.num_hidden_layers = len(path)
        if getattr(model.config, "layer_types", None):
            model.config.layer_types = [model.config.layer_types[index] for index in path]
    return model.eval().requires_grad_(False)


def logits(model, ids):
    return model(torch.tensor(np.asarray(ids))).logits.float().numpy()


def greedy(model, prompt, budget, stop_ids=()):
    """transformers' own `generate` on one unpadded prompt, without the stop token."""
    model.generation_config.eos_token_id = list(stop_ids) or None
    ids = torch.tensor([prompt])
    new = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=budget,
        do_sample=False,
        repetition_penalty=1.0,
        pad_token_id=0,
    )[0, len(prompt) :].tolist()
    return new[:-1] if new[-1] in stop_ids else new


def distance(ours, theirs):
    """The relative norm of the difference."""
    ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    chex.assert_equal_shape([ours, theirs])
    chex.assert_tree_all_finite([ours, theirs])
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def assert_close(ours, theirs, tolerance=TOLERANCE):
    chex.assert_scalar_in(distance(ours, theirs), 0, tolerance)
