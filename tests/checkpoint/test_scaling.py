"""The work of loading follows the bytes and the tensors, and not their squares."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxloop
from jaxloop import InputError
from jaxloop.checkpoint import stacking, tensor_file
from jaxloop.checkpoint.identity import identify
from jaxloop.checkpoint.safetensors_store import SafetensorsStore
from jaxloop.checkpoint.source import Source
from jaxloop.checkpoint.store import DerivedStore
from jaxloop.utils.files import write_json
from tests.checkpoint.test_adapters import adapted
from tests.checkpoints import edit_tensors


@pytest.fixture
def opened(monkeypatch):
    """The files whose headers have been parsed."""
    names, safe_open = [], tensor_file.safe_open

    def noted(path, **options):
        names.append(path.name)
        return safe_open(path, **options)

    monkeypatch.setattr(tensor_file, "safe_open", noted)
    return names


def write_many_tensors(folder, layers=2, experts=4, width=32):
    """One file with the tensors that Qwen3-30B-A3B-GPTQ-Int4 has, in tiny numbers and sizes."""
    random, group = np.random.default_rng(0), width

    def floats(*shape):
        return random.random(shape).astype(np.float16)

    def words(*shape):
        return random.integers(2**31, size=shape, dtype=np.int32)

    tensors = {name: floats(64, width) for name in ("model.embed_tokens.weight", "lm_head.weight")}
    tensors["model.norm.weight"] = floats(width)
    norms = "input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"]
    for name in ("gate", "up", "down"):
        matrices += [f"mlp.experts.{expert}.{name}_proj" for expert in range(experts)]
    for layer in (f"model.layers.{index}" for index in range(layers)):
        tensors |= {f"{layer}.{norm}.weight": floats(width) for norm in norms}
        tensors[f"{layer}.mlp.gate.weight"] = floats(experts, width)
        for matrix in matrices:
            tensors[f"{layer}.{matrix}.qweight"] = words(width // 8, width)
            tensors[f"{layer}.{matrix}.qzeros"] = words(width // group, width // 8)
            tensors[f"{layer}.{matrix}.scales"] = floats(width // group, width)
            tensors[f"{layer}.{matrix}.g_idx"] = np.arange(width, dtype=np.int32) // group
    save_file(tensors, folder / "model.safetensors")
    widths = "hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim"
    config = dict.fromkeys(widths, width) | {
        "model_type": "qwen3_moe",
        "vocab_size": 64,
        "num_hidden_layers": layers,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "num_experts": experts,
        "num_experts_per_tok": experts,
        "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": group},
    }
    write_json(folder / "config.json", config)
    return folder


def test_a_header_is_parsed_once_to_load_and_once_to_identify(tmp_path, opened):
    jaxloop.load(write_many_tensors(tmp_path), mesh="data=1")
    identify(Source.find(tmp_path))
    assert opened == ["model.safetensors"] * 2


def test_an_adapters_header_is_parsed_once(saved, tmp_path, opened):
    adapted(saved(), tmp_path)
    jaxloop.load(saved(), adapter=tmp_path, mesh="data=1")
    assert sorted(opened) == ["adapter_model.safetensors", "model.safetensors"]


def test_dropping_tensors_does_not_compare_each_name_with_all_others(folder):
    compared = []

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            compared.append(other)
            return str.__eq__(self, other)

    base = SafetensorsStore(Source.find(folder))
    assert not DerivedStore(base, {}, list(map(Name, base.tensors))).tensors
    assert len(compared) <= len(base.tensors)


def test_a_file_that_is_replaced_during_a_load_is_refused(folder):
    store = SafetensorsStore(Source.find(folder))
    edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(InputError, match="changed while it was being read"):
        store.read_whole("model.norm.weight")


@pytest.mark.parametrize("stack", [stacking.stacked_on_host, stacking.stacked_on_devices])
def test_a_stack_holds_each_layer_in_every_dtype(stack):
    """A shard has an odd number of items, so its int4s do not fill their last byte."""
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))
    by_column = jax.NamedSharding(mesh, jax.P(None, "model"))
    stacked = jax.NamedSharding(mesh, jax.P(None, None, "model"))
    numbers = np.random.default_rng(0).integers(-8, 8, (3, 5, 6))
    dtypes = "float32", "bfloat16", "float8_e4m3fn", "int8", "int4", "bool"
    expected = {name: numbers.astype(jnp.dtype(name)) for name in dtypes}
    layers = (
        {name: jax.device_put(array[index], by_column) for name, array in expected.items()}
        for index in range(3)
    )
    targets = {name: jax.ShapeDtypeStruct((3, 5, 6), name, sharding=stacked) for name in dtypes}
    stacks = stack(layers, targets)
    for name in dtypes:
        np.testing.assert_array_equal(np.asarray(stacks[name]), expected[name], strict=True)
        assert stacks[name].sharding == stacked


def test_a_cpu_runs_no_program_over_a_whole_stack(saved, monkeypatch):
    monkeypatch.delattr(stacking, "_set_layer")
    model = jaxloop.load(saved(), dtype="bfloat16", layout="stacked", mesh="data=1")
    assert model.layers.mlp.up_proj.weight.shape == (8, 96, 64)
