"""On the eight simulated CPU devices that conftest asks for."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxloop
from jaxloop import InputError
from tests import reference
from tests.checkpoints import VOCAB, random_ids, random_prompts, save_random
from tests.recording import Recorder
from tests.reference import PATHS, assert_close

LOOP = "block:2:5x2"
IDS = random_ids(4, 16)


def shard_shape(array):
    return array.addressable_shards[0].data.shape


@pytest.mark.parametrize(
    ("kind", "mesh", "layout"),
    [
        ("qwen-tied-14-2", "model=8", "stacked"),
        ("qwen-28-4", "model=8", "stacked"),
        ("llama-biases", "data=2,model=4", "stacked"),
        ("qwen-28-4", "data=2,model=4", "separate"),
        ("qwen-untied", None, "stacked"),
    ],
)
def test_any_mesh_gives_transformers_logits_and_tokens(saved, loaded, kind, mesh, layout):
    ours, theirs = loaded(kind, mesh=mesh, layout=layout), reference.load(saved(kind), PATHS[LOOP])
    assert_close(ours(IDS[:3], schedule=LOOP), reference.logits(theirs, IDS[:3]))
    prompts = random_prompts(1, 3, 40)
    replies = jaxloop.generate(ours, prompts, schedule=LOOP, max_new_tokens=8, stop_ids=())
    assert replies == [reference.greedy(theirs, prompt, 8) for prompt in prompts]


def test_sizes_that_do_not_divide_the_mesh(tmp_path):
    folder = save_random(tmp_path, vocab_size=267, intermediate_size=90, num_hidden_layers=2)
    ours = jaxloop.load(folder, dtype="float32", mesh="data=2,model=4")
    assert_close(ours(IDS), reference.logits(reference.load(folder), IDS))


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
    assert shard_shape(recorder.state.cache.keys) == (11, 2, 1, 16, 32)
    assert shard_shape(recorder.state.cache.values) == (11, 2, 1, 32, 16)
    (regroup,) = recorder.named("regroup")
    assert not re.search("all-gather|all-to-all|collective-permute", regroup.program.as_text())

    separate = loaded(mesh="data=2,model=4", layout="separate")
    assert shard_shape(separate.layers[7].mlp.up_proj.weight[...]) == (24, 64)


@pytest.mark.parametrize(
    ("names", "axis_type"),
    [(("data", "model"), AxisType.Explicit), (("model", "data"), AxisType.Auto)],
)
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


def test_a_mesh_with_other_axes_is_refused(saved):
    with pytest.raises(InputError, match="'x'"):
        jaxloop.load(saved(), mesh=Mesh(np.array(jax.devices()), ("x",)))
