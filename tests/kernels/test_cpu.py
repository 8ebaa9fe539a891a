"""The C kernels, as each compiler builds them."""

import platform
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxloop
from jaxloop.kernels import cpu
from tests.checkpoints import random_prompts
from tests.processes import python
from tests.recording import Recorder
from tests.reference import assert_close

# A process registers one build of the kernel, so each compiler gets its own.
ATTEND = """
import sys, numpy as np
from jaxloop.kernels import cpu
assert cpu.is_available()
queries, keys, values = np.load(sys.argv[1]).values()
tables, positions = np.int32([[2, 0, 1]]), np.int32([42])
np.save(sys.argv[2], cpu.paged_attention(queries, keys, values, tables, positions, None, None))
"""


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["gcc-11", "clang"])
def test_it_builds_and_gives_pytorchs_attention(compiler, tmp_path, monkeypatch):
    if not shutil.which(compiler):
        pytest.skip(f"There is no {compiler}.")
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    torch.manual_seed(0)
    queries, (keys, values) = torch.randn(2, 1, 3, 32), torch.randn(2, 1, 2, 3, 16, 32)
    np.savez(tmp_path / "inputs.npz", queries, keys, values)
    python("-c", ATTEND, tmp_path / "inputs.npz", tmp_path / "output.npy")
    own = (x[0, :, None, [2, 0, 1]].flatten(2, 3)[:, :, :43] for x in (keys, values))
    theirs = torch.nn.functional.scaled_dot_product_attention(queries, *own)
    assert_close(np.load(tmp_path / "output.npy"), theirs)


KINDS = "float32", "bfloat16", "int8", "float8_e4m3fn", "int4"
needs_a_compiler = pytest.mark.skipif(not cpu.is_available(), reason="There is no C compiler.")


@needs_a_compiler
@pytest.mark.parametrize("kind", KINDS)
def test_the_matmul_is_numpys_at_every_edge_of_a_tile(kind):
    rng = np.random.default_rng(0)
    for rows, outputs, inputs in [
        (1, 3, 16),
        (1, 70, 1104),
        (7, 67, 48),
        (9, 1, 48),
        (19, 131, 1104),
    ]:
        x = rng.standard_normal((rows, inputs), np.float32)
        scales = rng.random((outputs, max(1, inputs // 48)), np.float32)
        zeros = rng.integers(-8, 8, scales.shape)
        if kind == "int4":
            stored = rng.integers(-8, 8, (outputs, inputs)).astype(jnp.int4)
            grouped = scales, zeros.astype(jnp.int4)
        elif kind == "float8_e4m3fn":  # every number but NaN
            codes = rng.integers(127, size=(outputs, inputs)) + 128 * rng.integers(2, size=inputs)
            stored, grouped, zeros = np.uint8(codes).view(kind), (scales,), 0 * zeros
        else:
            stored = rng.uniform(-127, 127, (outputs, inputs)).astype(kind)
            grouped, scales, zeros = (), np.ones_like(scales), 0 * zeros
        by_group = stored.astype(float).reshape(*scales.shape, -1)
        matrix = ((by_group - zeros[..., None]) * scales[..., None]).reshape(outputs, inputs)
        size = np.abs(x) @ np.abs(matrix.T)
        assert np.max(np.abs(cpu.matmul(x, stored, *grouped) - x @ matrix.T) / size) < 1e-6


@needs_a_compiler
@pytest.mark.parametrize("seed", range(6))
def test_a_prefills_attention_is_numpys_under_any_mask(seed):
    rng = np.random.default_rng(seed)
    time, cached, dim = [(1, 0, 16), (70, 150, 48), (130, 16, 64)][seed % 3]
    window, cap = (None, None) if seed < 3 else (40, 2.0)
    queries = rng.standard_normal((2, 4, time, dim), np.float32)
    keys, values = rng.standard_normal((2, 2, 2, time + cached, dim), np.float32)
    starts, lengths, positions = rng.integers(time + 1, size=(3, 2, time + cached))
    ends = np.where(rng.random(starts.shape) < 0.3, 0, starts + lengths)
    keys[:, :, -1] = np.nan  # which must reach just the queries that see it

    indices = np.arange(time)[:, None]
    seen = (starts[:, None] <= indices) & (indices < ends[:, None])
    seen &= positions[:, :time, None] - positions[:, None] < (window or np.inf)
    scores = queries.astype(float) @ keys.repeat(2, axis=1).swapaxes(2, 3) / dim**0.5
    weights = np.where(seen[:, None], np.exp(cap * np.tanh(scores / cap) if cap else scores), 0)
    expected = weights @ values.repeat(2, axis=1) / np.maximum(weights.sum(-1)[..., None], 1e-30)

    new, old = ([x[:, :, part] for x in (keys, values)] for part in np.s_[:time, time:])
    output = cpu.tree_attention(queries, new, old, (starts, ends, positions), window, cap)
    np.testing.assert_allclose(output, expected, atol=3e-6)


@needs_a_compiler
@pytest.mark.parametrize(("window", "cap"), [(None, None), (40, 2.0)])
def test_attentions_gradient_is_pytorchs(window, cap):
    torch.manual_seed(0)
    qkv = [torch.randn(2, heads, 150, 32, requires_grad=True) for heads in (4, 2, 2)]
    indices, pull = torch.arange(150), torch.randn(2, 4, 150, 32)
    ends = indices + torch.randint(1, 150, (2, 150))
    behind = indices[:, None] - indices
    seen = (behind >= 0) & (behind < (window or 150)) & (indices[:, None] < ends[:, None, None])
    keys, values = (x.repeat_interleave(2, dim=1) for x in qkv[1:])
    scores = qkv[0] @ keys.mT / 32**0.5
    scores = cap * torch.tanh(scores / cap) if cap else scores
    (scores.masked_fill(~seen, -torch.inf).softmax(-1) @ values).backward(pull)

    mask = np.broadcast_arrays(indices, ends, indices)
    attend = lambda q, *kv: cpu.tree_attention(q, kv, None, mask, window, cap)  # noqa: E731
    _, pull_back = jax.vjp(attend, *(x.detach().numpy() for x in qkv))
    for ours, theirs in zip(pull_back(pull.numpy()), qkv, strict=True):
        np.testing.assert_allclose(ours, theirs.grad, atol=1e-5)


@needs_a_compiler
def test_fp8s_smallest_numbers_and_its_nan_are_kept():
    stored = np.zeros((256, 16), np.uint8)
    stored[:, 3] = np.arange(256)
    stored = stored.view(jnp.float8_e4m3fn)
    product = cpu.matmul(np.ones((1, 16)), stored, np.ones((256, 1), np.float32))
    np.testing.assert_array_equal(product[0], stored[:, 3].astype(np.float32))


@needs_a_compiler
@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.slow
def test_the_engine_multiplies_in_c_and_gives_xlas_tokens(saved, monkeypatch, quantize):
    model, prompts = jaxloop.load(saved(), mesh="data=1", quantize=quantize), random_prompts(3, 40)
    replies = {}
    for kernels in ("on", "off"):
        monkeypatch.setenv("JAXLOOP_KERNELS", kernels)
        recorder = Recorder()
        replies[kernels] = jaxloop.generate(model, prompts, stop_ids=(), stopwatch=recorder)
        text = recorder.named("decode")[0].lowered.as_text()
        assert ("jaxloop_matmul" in text) == (kernels == "on")
        text = recorder.named("prefill")[0].lowered.as_text()
        assert ("jaxloop_tree_attention" in text) == (kernels == "on")
    assert replies["on"] == replies["off"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "gcc-11",
        "clang",
        "cc -mno-avx512vbmi",
        "cc -mno-avx512f",
        "cc -mno-avx",
    ],  # the last is portable C
)
def test_the_kernels_of_other_compilers_and_processors(command, tmp_path, monkeypatch):
    if not shutil.which(command.split()[0]) or platform.machine() != "x86_64":
        pytest.skip(f"There is no {command}.")
    monkeypatch.setenv("CC", command)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code = "from tests.kernels.test_cpu import *; assert cpu.is_available(); "
    code += "[test_a_prefills_attention_is_numpys_under_any_mask(seed) for seed in range(6)]; "
    code += "test_attentions_gradient_is_pytorchs(40, 2.0); "
    python("-c", code + "[test_the_matmul_is_numpys_at_every_edge_of_a_tile(k) for k in KINDS]")
