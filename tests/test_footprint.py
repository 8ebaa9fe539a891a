import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from torch.utils.flop_counter import FlopCounterMode

from jaxloop import Config
from jaxloop.footprint import Footprint, flops, mesh_that_fits
from jaxloop.model.parameters import parameters
from tests import reference

BFLOAT16 = np.dtype(jnp.bfloat16)
# layers, hidden, intermediate, heads, key/value heads, vocabulary, tied -> published parameters
QWEN = {
    "0.5B": (24, 896, 4864, 14, 2, 151936, True, 494_032_768),
    "1.5B": (28, 1536, 8960, 12, 2, 151936, True, 1_543_714_304),
    "3B": (36, 2048, 11008, 16, 2, 151936, True, 3_085_938_688),
    "7B": (28, 3584, 18944, 28, 4, 152064, False, 7_615_616_512),
    "14B": (48, 5120, 13824, 40, 8, 152064, False, 14_770_033_664),
    "32B": (64, 5120, 27648, 40, 8, 152064, False, 32_763_876_352),
    "72B": (80, 8192, 29568, 64, 8, 152064, False, 72_706_203_648),
}


def qwen(size):
    layers, hidden, intermediate, heads, kv_heads, vocab, tied, _ = QWEN[size]
    return Config(
        vocab_size=vocab,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_layers=layers,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=hidden // heads,
        tied_head=tied,
    )


@pytest.mark.parametrize("size", QWEN)
def test_qwens_published_parameter_counts(size):
    assert sum(math.prod(p.shape) for p in parameters(qwen(size))) == QWEN[size][-1]


def test_weight_bytes_are_what_a_device_holds(loaded):
    model = loaded(mesh="data=2,model=4")
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(model))
    assert Footprint(model.config, model.dtype, model.mesh).weight_bytes() == held


def test_flops_are_what_pytorch_counts_token_by_token(saved, model):
    theirs = reference.load(saved(), reference.PATHS["block:2:5x2"], attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        reference.greedy(theirs, [1], 5)
    assert flops(model.config, 11, 1, 5) == pytest.approx(counter.get_total_flops(), rel=1e-4)


@pytest.mark.parametrize(
    ("size", "memory", "mesh"),
    [
        ("7B", 80e9, "data=8,model=1"),
        ("7B", 16e9, "data=4,model=2"),
        ("72B", 80e9, "data=2,model=4"),
        ("72B", 16e9, "data=1,model=8"),
        ("72B", None, "data=8,model=1"),
    ],
)
def test_the_default_mesh_is_the_least_model_parallelism_that_fits(size, memory, mesh):
    assert mesh_that_fits(qwen(size), BFLOAT16, 8, memory) == mesh


@pytest.mark.parametrize(("free", "size"), [(10, 1), (50_000, 25), (70_000, 34), (10**12, 100)])
def test_the_default_batch_fits_the_free_memory_in_equal_batches(monkeypatch, free, size):
    monkeypatch.setattr(Footprint, "_free_bytes", lambda _: free)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert Footprint(qwen("7B"), BFLOAT16, None).batch_size(100, bytes_a_row=1000) == size
