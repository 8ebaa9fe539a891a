"""The memory that a process really has: under cgroups and rlimits, and its share of a GPU."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import openai
import pytest

import jaxloop
from benchmarks.shapes import SHAPES
from jaxloop.commands import plan
from jaxloop.devices import gpu_share, memory
from jaxloop.devices.memory import free_memory, host_memory
from jaxloop.placement import Placement
from tests.checkpoints import QWEN_72B, random_ids, save_random
from tests.processes import started

GB = 10**9
UNLIMITED = 2**63 - 4096  # in version 1


@pytest.fixture
def cgroups(monkeypatch, tmp_path):
    """A machine of 1,000 GB with no reserve. Call it with the process's group, and what is seen."""

    def describe(version, own, root="/"):
        line, kind = {1: ("4:cpu,memory:", "cgroup x rw,cpu,memory"), 2: ("0::", "cgroup2 x rw")}[
            version
        ]
        (tmp_path / "cgroup").write_text(f"9:name=systemd:/other\n{line}{own}\n")
        mounts = f"1 0 8:1 / / rw - ext4 /dev/vda rw\n2 1 0:9 {root} {tmp_path}/fs rw shared:4 - "
        (tmp_path / "mountinfo").write_text(f"{mounts}{kind}\n")

        def group(name, limit, used, cached=0, high="max"):
            (folder := tmp_path / "fs" / name).mkdir(parents=True, exist_ok=True)
            stats = {"active_file": cached // 4, "inactive_file": cached - cached // 4, "shmem": GB}
            files = {"max": limit or "max", "high": high, "current": used}
            if version == 1:
                stats = {f"total_{key}": value for key, value in stats.items()}
                stats["hierarchical_memory_limit"] = limit or UNLIMITED
                files = {"usage_in_bytes": used}
            files["stat"] = "\n".join(f"{key} {value}" for key, value in stats.items())
            for suffix, value in files.items():
                (folder / f"memory.{suffix}").write_text(f"{value}\n")

        return group

    machine = SimpleNamespace(total=1000 * GB, available=900 * GB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: machine)
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    monkeypatch.setattr(memory, "_RESERVE", 0)
    return describe


def limit_and_free():
    return host_memory() / GB, free_memory(jax.devices()[0], 1) / GB


@pytest.mark.parametrize("version", [1, 2])
def test_the_tightest_of_nested_cgroups_counts_and_cached_files_are_free(cgroups, version):
    group = cgroups(version, "/job/step/task")
    assert limit_and_free() == (1000, 900)
    group("job/step/task", None, 5 * GB)
    group("job/neighbour", GB, GB)
    assert limit_and_free() == (1000, 900)
    group("job/step", 16 * GB, 15 * GB, cached=10 * GB)
    assert limit_and_free() == (16, 11)
    group("job", 32 * GB, 30 * GB, cached=4 * GB)
    assert limit_and_free() == (16, 6)


@pytest.mark.parametrize(
    ("version", "own", "root"), [(1, "/docker/1f", "/docker/1f"), (2, "/", "/")]
)
def test_a_container_refuses_weights_that_its_host_could_hold(cgroups, version, own, root):
    group = cgroups(version, own, root)
    assert Placement.attached(SHAPES["7B"], mesh="data=1").weight_bytes() > 30 * GB
    group("", 8 * GB, GB)
    with pytest.raises(jaxloop.InputError, match=r"has 8\.0 GB.*container's limit"):
        Placement.attached(SHAPES["7B"], mesh="data=1")


def test_a_group_that_is_throttled_is_capped_there(cgroups):
    cgroups(2, "/user")("user", None, 3 * GB, high=2 * GB)
    assert limit_and_free() == (2, 0)


CAPPED = """
import resource, sys, jax, psutil
from jaxloop.commands.main import main
from jaxloop.engine.scheduler import Scheduler

jax.jit(jax.numpy.sin)(1.0)
kind, field = sys.argv.pop(), sys.argv.pop()
limit = getattr(psutil.Process().memory_info(), field) + 12 * 10**8
resource.setrlimit(getattr(resource, kind), (limit, limit))
preempt = Scheduler._preempt
Scheduler._preempt = lambda *arguments: print("preempted", flush=True) or preempt(*arguments)
main()
"""


@pytest.mark.parametrize(
    "cap",
    [
        pytest.param(("data", "RLIMIT_DATA"), marks=pytest.mark.slow),
        pytest.param(("vms", "RLIMIT_AS"), marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.filterwarnings("ignore:deprecated")  # the client's, of completions
def test_a_capped_server_preempts_and_answers_every_request(tmp_path, cap):
    """Its cache takes 256 kB a token, so the replies together would need 2 GB."""
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 256}
    save_random(tmp_path, model_type="llama", hidden_size=16, **heads)
    flags = "--model", tmp_path, "--port", 0, "--context", 256
    with started("-c", CAPPED, "serve", *flags, *cap) as process:
        url = re.search(r"http://[^,]+", process.stdout.readline())[0]
        client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0)

        def reply(seed):
            prompt = random_ids(8, seed=seed).tolist()
            settings = {"model": "none", "max_tokens": 240, "temperature": 0}
            return client.completions.create(prompt=prompt, **settings).choices[0].text

        with ThreadPoolExecutor(32) as pool:
            replies = list(pool.map(reply, [*range(16)] * 2))
        process.kill()
        assert "preempted" in process.stdout.read()
    assert replies[:16] == replies[16:]


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    """Call it with nvidia-smi's answer."""

    def describe(answer):
        (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{answer}'\n")
        tool.chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    for name in ("JAX_PLATFORMS", "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(name, raising=False)
    return describe


@pytest.mark.parametrize(
    ("answer", "users", "share"),
    [
        ("81559 MiB, Disabled\n81559 MiB, Disabled", None, "0.9000"),
        ("15360 MiB, [N/A]", None, "0.8137"),  # which leaves 3 GB of 16.1
        ("2048 MiB, [N/A]\n81559 MiB, Disabled", None, "0.7500"),
        ("81559 MiB, Enabled", None, None),
        ("[N/A], [N/A]", None, None),
        ("81559 MiB, Disabled", "XLA_CLIENT_MEM_FRACTION", "0.5"),
        ("81559 MiB, Disabled", "XLA_PYTHON_CLIENT_MEM_FRACTION", None),
    ],
)
def test_a_command_takes_most_of_a_gpu(cli, gpus, monkeypatch, answer, users, share):
    gpus(answer)
    if users:
        monkeypatch.setenv(users, "0.5")
    seen, before = [], dict(os.environ)
    monkeypatch.setattr(plan, "command", lambda: seen.append(os.environ.get(gpu_share.VARIABLE)))
    assert cli("plan").code == 0
    assert seen == [share]
    assert os.environ.get(gpu_share.VARIABLE) == before.get(gpu_share.VARIABLE)


def test_plan_assumes_that_share_of_another_gpu(cli, gpus, monkeypatch, tmp_path):
    gpus("15360 MiB, [N/A]")
    (tmp_path / "config.json").write_text(json.dumps(QWEN_72B))

    def usable(gigabytes):
        result = cli("plan", "--model", tmp_path, "--device-memory", gigabytes)
        return re.search(r"may use ([\d.]+) GB", result.out)[1]

    assert [usable(80), usable(24)] == ["72.0", "21.0"]
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    assert usable(80) == "40.0"
