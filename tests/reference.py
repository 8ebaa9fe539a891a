"""The PyTorch reference. It shares no code with jaxloop, and is told paths, not schedules."""

import copy
import functools
import json
import re
from pathlib import Path

import chex
import numpy as np
import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM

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


# How checkpoints name the tensors that transformers joins as it loads a mixture of experts.
_GRANITE = {
    "router.weight": "router.layer",
    "experts.gate_up_proj": "input_linear",
    "experts.down_proj": "output_linear",
}
_BY_EXPERT = {
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
    "qwen3_moe": ("mlp", "gate_proj", "up_proj", "down_proj"),
    "qwen2_moe": ("mlp", "gate_proj", "up_proj", "down_proj"),
}


def load(folder, path=None, dtype=torch.float32, **settings):
    """transformers' model, with its layers physically copied in the order of `path`."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **settings)
    return _following(model, path)


def streamed(folder, path=None, dtype=torch.float32, prepare=lambda _, tensor: tensor):
    """The same model, in which each module holds its weights only while it runs."""
    files = {}
    for file in _weight_files(Path(folder)):
        with safe_open(file, "pt") as opened:
            files |= dict.fromkeys(opened.keys(), file)
    tables = "model.embed_tokens.weight", "lm_head.weight"  # a tied model may store either

    def stored(name):
        if name in files:
            with safe_open(files[name], "pt") as opened:
                return opened.get_tensor(name)
        if name in tables:
            return stored(tables[1 - tables.index(name)])
        layer, _, part = re.split(r"\.(mlp|block_sparse_moe)\.", name)
        if config.model_type == "granitemoe":
            return stored(f"{layer}.block_sparse_moe.{_GRANITE[part]}.weight")
        if part == "gate.weight":
            return stored(f"{layer}.block_sparse_moe.{part}")
        module, *matrices = _BY_EXPERT[config.model_type]
        matrices = matrices[2:] if part == "experts.down_proj" else matrices[:2]
        experts = (f"{layer}.{module}.experts.{at}" for at in range(config.num_experts))
        return torch.stack(
            [torch.cat([stored(f"{e}.{m}.weight") for m in matrices]) for e in experts]
        )

    def fill(module, _):
        if hasattr(module, "scalar_embed_scale"):  # Gemma's embedding
            module.embed_scale = torch.tensor(module.scalar_embed_scale)
        for name in list(module._parameters):
            if module._parameters[name] is not None:
                own = f"{module.stored_as}.{name}"
                tensor = prepare(own, stored(own)).to(dtype)
                setattr(module, name, torch.nn.Parameter(tensor, requires_grad=False))

    def empty(module, *_):
        module.to("meta")

    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    for name, module in model.named_modules():
        if list(module.parameters(recurse=False)):
            module.stored_as = name
            module.register_forward_pre_hook(fill)
            module.register_forward_hook(empty)
    return _following(model, path)


def _weight_files(folder):
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    return [folder / name for name in set(index["weight_map"].values())]


def rounded_to_int8(name, tensor):
    """A matrix with each row on its own grid of 255 values. A router is left as it is."""
    if tensor.ndim < 2 or name.endswith(("gate.weight", "router.weight", "conv1d.weight")):
        return tensor
    peak = tensor.float().abs().amax(dim=-1, keepdim=True).clamp(min=1e-30)
    return torch.round(tensor.float() * 127 / peak) * (peak / 127)


def rounded_to_int4(name, tensor):
    """Each group of a row on its own grid of 16 values, from its least to its greatest."""
    if "layers" not in name or rounded_to_int8(name, tensor) is tensor:
        return rounded_to_int8(name, tensor)
    groups = tensor.float().unflatten(-1, (-1, np.gcd(64, tensor.shape[-1])))
    low = groups.amin(-1, keepdim=True).clamp(max=0)
    spread = (groups.amax(-1, keepdim=True).clamp(min=0) - low).clamp(min=1e-30)
    density = torch.tensor(15.0) / spread
    zero = torch.round(-low * density)
    levels = (torch.round(groups * density) + zero).clamp(0, 15)
    return ((levels - zero) * (spread / 15)).flatten(-2)


def _following(model, path):
    if path is not None:
        layers = [copy.deepcopy(model.model.layers[index]) for index in path]
        for position, layer in enumerate(layers):
            mixer_of(layer).layer_idx = position
        model.model.layers = torch.nn.ModuleList(layers)
        model.config.num_hidden_layers = len(path)
        if getattr(model.config, "layer_types", None):
            model.config.layer_types = [model.config.layer_types[index] for index in path]
    return model.eval().requires_grad_(False)


class Damped(torch.nn.Module):
    """A unit of layers, run `passes` times by the formulas for damping. It has no cache."""

    def __init__(self, layers, passes, step=1, anchor=0, scale=1):
        super().__init__()
        self.copies = torch.nn.ModuleList(copy.deepcopy(layers) for _ in range(passes))
        self.step, self.anchor = step, anchor
        for again in self.copies[1:]:
            scale_branches(again, [(scale, scale)] * len(again))

    def forward(self, x, **inputs):
        outputs = []
        for layers in self.copies:
            outputs.append(functools.reduce(lambda y, layer: layer(y, **inputs), layers, x))
            x = x + self.step * (outputs[-1] - x)
        return self.anchor * outputs[0] + (1 - self.anchor) * x


def damped(folder, units):
    """`units` maps a unit's first layer and end to the arguments of Damped."""
    model = load(folder, use_cache=False)
    layers = model.model.layers
    for (start, stop), options in units.items():
        layers[start] = Damped(layers[start:stop], **options)
        for index in range(start + 1, stop):
            layers[index] = Damped(torch.nn.ModuleList(), 1)  # which changes nothing
    return model


def mixer_of(layer):
    return layer.self_attn if hasattr(layer, "self_attn") else layer.linear_attn


def mlp_of(layer):
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe


def router_of(layer):
    return layer.mlp.gate if hasattr(layer, "mlp") else layer.block_sparse_moe.router


def scale_branches(layers, scales):
    for layer, pair in zip(layers, scales, strict=True):
        ends = getattr(layer, "linear_attn", None) or layer.self_attn.o_proj, mlp_of(layer)
        if hasattr(layer, "post_feedforward_layernorm"):
            ends = layer.post_attention_layernorm, layer.post_feedforward_layernorm
        for module, scale in zip(ends, pair, strict=True):
            module.register_forward_hook(lambda _m, _i, output, scale=scale: scale * output)


def log_probability(model, prompt, continuation, temperature=1):
    predictions = model(torch.tensor([prompt + continuation])).logits[0, len(prompt) - 1 : -1]
    return (predictions / temperature).log_softmax(-1)[range(len(continuation)), continuation].sum()


def logits(model, ids):
    return model(torch.tensor(np.asarray(ids))).logits.float().numpy()


def greedy(model, prompt, token_limit, stop_ids=()):
    """transformers' own `generate` on one unpadded prompt, without the stop token."""
    model.generation_config.eos_token_id = list(stop_ids) or None
    ids = torch.tensor([prompt])
    new = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=token_limit,
        do_sample=False,
        repetition_penalty=1.0,
        pad_token_id=0,
    )[0, len(prompt) :].tolist()
    return new[:-1] if new[-1] in stop_ids else new


def assert_greedy(theirs, prompts, replies, token_limit, stops=()):
    """Each token, and each stop, is the reference's choice after the tokens before it."""
    for prompt, reply in zip(prompts, replies, strict=True):
        chosen = logits(theirs, [prompt + reply])[0, len(prompt) - 1 :].argmax(-1)
        assert reply == chosen[:-1].tolist()
        assert not set(reply) & set(stops)
        assert len(reply) == token_limit or chosen[-1] in stops


def distance(ours, theirs):
    """The relative norm of the difference."""
    ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    chex.assert_equal_shape([ours, theirs])
    chex.assert_tree_all_finite([ours, theirs])
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def assert_close(ours, theirs, tolerance=TOLERANCE):
    chex.assert_scalar_in(distance(ours, theirs), 0, tolerance)
