"""On the eight simulated CPU devices that conftest asks for."""

import functools
import math
import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxloop
from benchmarks.shapes import SHAPES
from jaxloop import InputError
from jaxloop.devices.sharding import arranged
from tests import reference
from tests.checkpoints import VOCAB, random_ids, random_prompts, save_random
from tests.recording import Recorder
from tests.reference import PATHS, assert_close, assert_greedy

LOOP = "block:2:5x2"
IDS = random_ids(4, 16)


def shard_shape(array):
    return array.addressable_shards[0].data.shape


HEADS = sorted({(shape.num_heads, shape.num_kv_heads) for shape in SHAPES.values()})
MESHES = [f"data={n // m},model={m}" for n in (1, 2, 4, 8) for m in (1, 2, 4, 8) if m <= n]
IN_CI = [
    ((12, 2), "data=1,model=4", "separate"),
    ((14, 2), "data=1,model=8", "stacked"),
    ((16, 2), "data=8,model=1", "stacked"),
    ((28, 4), "data=1,model=8", "separate"),
    ((40, 8), "data=2,model=4", "stacked"),
    ((64, 8), "data=1,model=2", "stacked"),
]
MARKS = dict.fromkeys(IN_CI, pytest.mark.slow) | dict.fromkeys(IN_CI[::4], ())
GRID = [
    (heads, mesh, layout)
    for heads in HEADS
    for mesh in MESHES
    for layout in ("stacked", "separate")
]


@pytest.fixture(scope="module")
def with_heads(tmp_path_factory):
    """With 2 key/value heads, no mesh divides the vocabulary, and only 2 the MLP."""

    @functools.cache
    def save(heads, kv_heads):
        sizes = {"vocab_size": 267, "intermediate_size": 90} if kv_heads == 2 else {}
        sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
        folder = tmp_path_factory.mktemp("heads")
        return save_random(folder, hidden_size=4 * heads, num_hidden_layers=3, **sizes)

    return save


@pytest.mark.parametrize(
    ("heads", "mesh", "layout"),
    [pytest.param(*case, marks=MARKS.get(case, pytest.mark.exhaustive)) for case in GRID],
    ids=str,
)
def test_every_head_layout_on_any_mesh_gives_transformers_logits_and_tokens(
    with_heads, heads, mesh, layout
):
    ours = jaxloop.load(with_heads(*heads), dtype="float32", mesh=mesh, layout=layout)
    theirs = reference.load(with_heads(*heads), [0, 1, 1, 2])
    assert_close(ours(IDS[:3], schedule="layer:1:2x2"), reference.logits(theirs, IDS[:3]))
    prompts, token_limit = random_prompts(1, 3, 40), 33
    replies = jaxloop.generate(
        ours, prompts, schedule="layer:1:2x2", max_new_tokens=token_limit, stop_ids=()
    )
    assert_greedy(theirs, prompts, replies, token_limit)


def test_split_biases_and_the_default_mesh(saved, loaded):
    expected = reference.logits(reference.load(saved("llama-biases"), PATHS[LOOP]), IDS)
    for mesh in ("data=2,model=4", None):
        assert_close(loaded("llama-biases", mesh=mesh)(IDS, schedule=LOOP), expected)


def test_one_of_eight_devices_holds_under_two_fifths_of_the_layers_with_14_heads(loaded, layout):
    layers = jax.tree.leaves(loaded("qwen-tied-14-2", mesh="model=8", layout=layout).layers)
    held = sum(array.addressable_shards[0].data.size for array in layers)
    assert held < 0.4 * sum(array.size for array in layers)


@pytest.mark.parametrize(
    ("layout", "quantize"), [("stacked", None), ("stacked", "int8"), ("separate", None)]
)
@pytest.mark.slow
def test_a_decoding_step_gathers_no_weights_and_has_two_all_reduces_a_layer(
    with_heads, layout, quantize
):
    model = jaxloop.load(with_heads(40, 8), mesh="model=8", layout=layout, quantize=quantize)
    recorder = Recorder()
    jaxloop.generate(model, IDS[:2], schedule="layer:1:2x2", max_new_tokens=33, stopwatch=recorder)
    text = "".join(
        recorder.named(name)[-1].program.as_text() for name in ("start", "decode", "advance")
    )
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    found = re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", text)
    sizes = [
        (kind, math.prod(map(int, re.findall(r"\d+", shape.partition("[")[2].partition("]")[0]))))
        for shape, kind in found
    ]
    # One more joins the embedding's rows. The argmax gathers a number from each device and row.
    hidden_state = ("all-reduce", 2 * 160)
    assert sizes.count(hidden_state) == 2 + 1
    assert all(size <= 2 * 8 for kind, size in sizes if (kind, size) != hidden_state)


@pytest.mark.slow
def test_a_growing_cache_sampling_and_scores_do_not_depend_on_the_mesh(loaded):
    settings = {"max_new_tokens": 140, "temperature": 1.0, "top_k": 20, "stop_ids": ()}
    prompts = random_prompts(2, 9, 16)
    sharded, single = loaded(mesh="data=2,model=2"), loaded()
    replies = jaxloop.generate(single, prompts, **settings)
    assert jaxloop.generate(sharded, prompts, **settings) == replies
    assert_close(jaxloop.score(sharded, prompts, replies), jaxloop.score(single, prompts, replies))


def test_parameters_activations_and_cache_are_really_split(loaded):
    model = loaded(mesh="data=2,model=4")  # 2 key/value heads
    assert shard_shape(model.layers.self_attn.q_proj.weight[...]) == (8, 32, 64)
    assert shard_shape(model.layers.self_attn.o_proj.weight[...]) == (8, 64, 32)
    assert shard_shape(model.layers.mlp.up_proj.weight[...]) == (8, 24, 64)
    assert shard_shape(model.layers.mlp.down_proj.weight[...]) == (8, 64, 24)
    assert shard_shape(model.lm_head.weight[...]) == (VOCAB // 4, 64)
    assert shard_shape(model.hidden_states(IDS)) == (9, 2, 16, 64)
    assert shard_shape(model(IDS)) == (2, 16, VOCAB // 4)

    recorder = Recorder()
    jaxloop.generate(model, IDS, schedule=LOOP, stopwatch=recorder)
    pages = recorder.decoded_caches[0]
    assert shard_shape(pages.keys) == shard_shape(pages.values) == (1, 1, pages.pages, 16, 16)
    for name in ("read_pages", "prefill", "write_pages", "decode"):
        text = recorder.named(name)[0].program.as_text()
        assert not re.search("all-to-all|collective-permute", text)

    separate = loaded(mesh="data=2,model=4", layout="separate")
    assert shard_shape(separate.layers[7].mlp.up_proj.weight[...]) == (24, 64)


@pytest.mark.parametrize(
    ("names", "axis_type"),
    [(("data", "model"), AxisType.Explicit), (("model", "data"), AxisType.Auto)],
)
@pytest.mark.slow
def test_a_users_own_mesh_and_inputs(saved, model, names, axis_type):
    mesh = Mesh(np.reshape(jax.devices()[:8], (2, 4)), names, (axis_type,) * 2)
    ours = jaxloop.load(saved(), dtype="float32", mesh=mesh)
    ids = jax.device_put(IDS, NamedSharding(mesh, PartitionSpec("data")))
    expected, reply = model(IDS), jaxloop.generate(model, IDS)
    assert_close(ours(ids), expected)
    with jax.set_mesh(mesh):
        inside = jaxloop.load(saved(), dtype="float32", mesh=mesh)
        assert_close(inside(ids), expected)
        assert_close(jax.jit(lambda model, ids: model(ids))(inside, ids), expected)
        assert jaxloop.generate(inside, IDS) == reply
        assert_close(inside(ids).mean(axis=-1), np.mean(np.asarray(expected), axis=-1))
    assert jaxloop.load(saved(), mesh=ours.mesh).mesh == ours.mesh


@pytest.mark.parametrize(
    "mesh", ["", "8", "data=0", "data=2,data=2", "tensor=2", "data=two", "data=4,model=4"]
)
def test_a_bad_mesh_is_refused(saved, mesh):
    with pytest.raises(InputError, match=re.escape(repr(mesh))):
        jaxloop.load(saved(), mesh=mesh)


@pytest.mark.parametrize(("kind", "slices"), [("TPU v6 lite", 1), ("NVIDIA H100", 2)])
def test_a_mesh_need_not_follow_a_torus_and_may_cross_slices(kind, slices):
    """`jax.make_mesh` refuses both."""
    devices = [
        SimpleNamespace(
            id=n,
            platform="tpu" if "TPU" in kind else "gpu",
            device_kind=kind,
            coords=(n % 4, n // 4, 0),
            core_on_chip=0,
            slice_index=n * slices // 16,
        )
        for n in range(16)
    ]
    grid = arranged(devices, (2, 8))
    assert sorted(device.id for device in grid.flat) == list(range(16))
    assert [len({device.slice_index for device in row}) for row in grid] == [1, 1]


def test_a_mesh_with_other_axes_is_refused(saved):
    with pytest.raises(InputError, match="'x'"):
        jaxloop.load(saved(), mesh=Mesh(np.array(jax.devices()), ("x",)))
