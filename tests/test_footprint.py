import json
import math
import re
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.abstract import compile_job
from benchmarks.shapes import SHAPES
from jaxloop import InputError, Schedule
from jaxloop.devices.memory import warn_if_plan_unreliable
from jaxloop.devices.sharding import device_mesh, mesh_text
from jaxloop.engine.footprint import Footprint
from jaxloop.engine.workload import Workload
from jaxloop.model.cost import Cost
from jaxloop.model.parameters import parameters
from jaxloop.placement import Placement
from jaxloop.training.memory import training_tokens
from tests import reference
from tests.checkpoints import QWEN_72B
from tests.processes import python
from tests.recording import OPTIMISED

BFLOAT16 = np.dtype(jnp.bfloat16)
PUBLISHED = {
    "0.5B": 494_032_768,
    "1.5B": 1_543_714_304,
    "3B": 3_085_938_688,
    "7B": 7_615_616_512,
    "14B": 14_770_033_664,
    "32B": 32_763_876_352,
    "72B": 72_706_203_648,
}


def assert_planned(placement, schedule, rows, prompt, token_limit):
    programs = compile_job(placement, schedule, rows, prompt, token_limit, options=OPTIMISED)
    peak = max(program.peak_bytes for program in programs)
    footprint, workload = Footprint(placement), Workload.of(schedule, prompt, token_limit, rows)
    need = footprint.need(workload, footprint.unlimited(workload, rows))
    assert sum(need) == pytest.approx(peak - placement.weight_bytes(), rel=0.15)  # these are exact


@pytest.mark.parametrize("size", PUBLISHED)
def test_qwens_published_parameter_counts(size):
    assert sum(math.prod(p.shape) for p in parameters(SHAPES[size])) == PUBLISHED[size]


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_weight_bytes_are_what_a_device_holds(loaded, quantize):
    model = loaded(mesh="data=2,model=4", quantize=quantize)
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(model))
    assert Placement.of(model).weight_bytes() == held


def test_flops_are_what_pytorch_counts_token_by_token(saved, model):
    theirs = reference.load(saved(), reference.PATHS["block:2:5x2"], attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        reference.greedy(theirs, [1], 5)
    flops = Cost(model).flops(Schedule.parse("block:2:5x2", 8), 1, 5)
    assert flops == pytest.approx(counter.get_total_flops(), rel=1e-4)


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
    assert mesh_text(Placement(SHAPES[size], BFLOAT16).fitted(8, memory).mesh) == mesh


@pytest.mark.parametrize(
    ("size", "dtype", "quantize", "mesh", "rows", "prompt", "token_limit"),
    [
        ("72B", "bfloat16", None, "model=8", 100, 192, 700),  # mostly cache
        ("72B", "bfloat16", "int8", "data=1", 8, 192, 16),
        ("1.5B", "float32", None, "model=8", 1, 12_000, 16),  # mostly the prefill's temporaries
        ("0.5B", "bfloat16", None, "data=2", 2, 100, 16),  # the head, widened for a last row
    ],
)
@pytest.mark.slow
def test_the_plan_is_within_15_percent_of_the_compilers_analysis(
    size, dtype, quantize, mesh, rows, prompt, token_limit
):
    config = SHAPES[size]
    placement = Placement(
        config, np.dtype(dtype), device_mesh(mesh, config.head_groups), quantize=quantize
    )
    schedule = Schedule.parse("layer:25%:50%x2", config.num_layers)
    assert_planned(placement, schedule, rows, prompt, token_limit)


@pytest.mark.usefixtures("optimising_processes")
@pytest.mark.slow
def test_the_72b_compiles_for_32_devices_as_the_plan_command_says(cli, tmp_path):
    flags = "--mesh data=2,model=16 --dtype bfloat16 --batch-size 100 --max-new-tokens 512".split()
    peaks = dict(re.findall(r"(\w+): ([\d.]+) GB", python("-m", "benchmarks.memory", *flags)))
    (tmp_path / "config.json").write_text(json.dumps(QWEN_72B))
    row = re.search("layer:20:40x2 .*", cli("plan", "--model", tmp_path, *flags).out)[0]
    weights, _, _, total = map(float, re.findall(r"([\d.]+) GB", row))
    programs = [float(peaks[name]) for name in ("prefill", "grow", "decode")]
    assert weights < min(programs)
    assert total - weights == pytest.approx(max(programs) - weights, rel=0.15)


def with_free_memory(monkeypatch, free):
    monkeypatch.setattr(Footprint, "free_bytes", lambda _: free)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    return Footprint(Placement(SHAPES["7B"], BFLOAT16, layout="separate"))


LOOPED = Schedule.parse("layer:25%:50%x2", 28)


@pytest.mark.parametrize("free", [1e9, 3e9, 24e9, 45e9])
def test_the_limits_fill_the_free_memory_and_hold_any_one_reply(monkeypatch, free):
    footprint, workload = with_free_memory(monkeypatch, free), Workload.of(LOOPED, 192, 4096, 600)
    limits = footprint.limits(workload)
    assert 0.6 * free < sum(footprint.need(workload, limits)) <= free
    assert limits.pools[0].pages * limits.page >= 192 + 4095


def test_a_given_batch_size_bounds_the_rows(monkeypatch):
    footprint, workload = with_free_memory(monkeypatch, 45e9), Workload.of(LOOPED, 192, 4096, 600)
    assert [footprint.limits(workload, size).rows for size in (None, 5, 400)] == [256, 5, 400]


@pytest.mark.parametrize("given", [None, 4])
@pytest.mark.parametrize(
    ("workload", "field"),
    [
        (Workload.of(LOOPED, 192, 30_000), "token_limit"),
        (Workload.of(LOOPED, 30_000, 16), "prompt"),
        (Workload.to_score([LOOPED], 30_000), "prompt"),
    ],
)
def test_a_sequence_that_cannot_fit_is_refused_with_one_that_can(
    monkeypatch, workload, field, given
):
    footprint = with_free_memory(monkeypatch, 1e9)
    with pytest.raises(InputError, match=r"1\.00 GB free") as refusal:
        footprint.limits(workload, given)
    noun = field.removeprefix("token_")
    size = int(re.search(rf"A {noun} of ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    assert footprint.limits(workload._replace(**{field: size}), given).rows <= 1
    with pytest.raises(InputError):
        footprint.limits(workload._replace(**{field: size + 1}), given)


def test_the_plan_follows_the_loops_that_keep_the_plain_models_cache(cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_72B))
    loops = [f"--loop=model:x2{option}" for option in ("", "@cache=first", "@on=prompt")]
    out = cli("plan", "--model", tmp_path, "--max-new-tokens", 3000, "--mesh", "data=1", *loops).out
    rows = re.findall(r"^(?:none|model\S+) +\d+ +\S+ GB +(\S+) GB .* (\S+) TFLOP", out, re.M)
    cache, flops = np.array(rows, float).T
    assert cache / cache[0] == pytest.approx([1, 2, 1, 1], abs=0.05)
    assert flops[0] < flops[3] < 1.07 * flops[0]
    assert 0.98 * flops[1] < flops[2] < flops[1]


@pytest.mark.parametrize("option", ["@cache=first", "@on=prompt"])
@pytest.mark.slow
def test_the_plan_of_those_loops_is_near_the_compilers_analysis(option):
    config = SHAPES["7B"]
    placement = Placement(config, np.dtype("float32"), device_mesh("model=4", config.head_groups))
    schedule = Schedule.parse(f"block:4:24x4{option}", config.num_layers)
    assert_planned(placement, schedule, 64, 192, 300)


@pytest.fixture
def gpu(monkeypatch):
    """A stand-in for the attached device."""
    client, stats = (
        SimpleNamespace(platform_version="cuda 13"),
        {"bytes_in_use": 0, "bytes_limit": 2**36},
    )
    device = SimpleNamespace(platform="gpu", client=client, compute_capability="9.0", stats=stats)
    device.memory_stats = lambda: device.stats
    monkeypatch.setattr(jax, "local_devices", lambda *_: [device])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    return device


def test_a_gpu_before_ampere_is_planned_with_widened_weights_and_a_notice(gpu, caplog):
    footprint, needs = Footprint(Placement(SHAPES["7B"], BFLOAT16, layout="separate")), {}
    workload = Workload.of(LOOPED, 192, 16)
    for gpu.compute_capability in ("8.0", "7.5"):
        assert not caplog.text
        warn_if_plan_unreliable(BFLOAT16)
        needs[gpu.compute_capability] = footprint.need(workload, footprint.unlimited(workload, 1))
    assert "older than Ampere" in caplog.text
    assert needs["8.0"].working < 10**8 < 4 * 152_064 * 3584 < needs["7.5"].working  # the head


def test_a_gpu_with_no_memory_figures_is_not_given_the_hosts(gpu, monkeypatch, caplog):
    gpu.stats = None
    monkeypatch.delattr("psutil.virtual_memory")
    warn_if_plan_unreliable(BFLOAT16)
    assert Footprint(Placement(SHAPES["7B"], BFLOAT16)).limits(Workload.of(LOOPED, 192, 16)).rows
    assert "reports no memory figures" in caplog.text


def test_a_refusal_on_a_gpu_names_the_share_that_jax_takes(gpu):
    gpu.stats["bytes_limit"] = 10**6
    footprint = Footprint(Placement(SHAPES["7B"], BFLOAT16))
    with pytest.raises(InputError, match="XLA_CLIENT_MEM_FRACTION"):
        footprint.limits(Workload.of(LOOPED, 192, 16))
    with pytest.raises(InputError, match="XLA_CLIENT_MEM_FRACTION"):
        training_tokens(footprint.placement, LOOPED, 192, footprint.free_bytes())


def test_a_batch_that_fits_with_sliding_caches_is_not_cut_to_one_row(monkeypatch):
    footprint = with_free_memory(monkeypatch, 5e9)
    config = replace(SHAPES["7B"], sliding_window=4096, sliding_layers=tuple(range(28)))
    footprint = Footprint(replace(footprint.placement, config=config))
    limits = footprint.limits(Workload.of(LOOPED, 192, 30_000, 4))
    assert (limits.rows, [pool.window for pool in limits.pools]) == (4, [4096])


@pytest.mark.parametrize(
    "fields",
    [
        {"num_experts": 32, "experts_per_token": 4, "intermediate_size": 768},
        {"sliding_window": 256, "sliding_layers": (0, 1, 3)},
    ],
    ids=["experts", "windows"],
)
@pytest.mark.slow
def test_the_plan_holds_for_shapes_that_it_was_not_fitted_to(fields):
    config = replace(SHAPES["3B"], num_layers=4, vocab_size=20_000, num_kv_heads=8, **fields)
    placement = Placement(
        config, np.dtype("float32"), device_mesh("model=2", config.head_groups), "separate"
    )
    assert_planned(placement, Schedule.parse("block:1:3x2", 4), 10, 900, 20)
