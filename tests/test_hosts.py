"""Two real processes on loopback. No test lets JAX look for a cluster."""

import json
import os
import re
import shutil
import socket
from contextlib import ExitStack, contextmanager
from unittest.mock import Mock

import jax
import pytest
from safetensors.numpy import load_file, save

from convert.to_orbax import to_orbax
from jaxloop import InputError
from jaxloop.commands.cluster import cluster
from tests import reference
from tests.checkpoints import edit_tensors, save_random
from tests.processes import ended, started, wait_for_lines

FLAGS = "--lengths 12 --samples 5 --max-new-tokens 6 --prompt {input} --methods loop".split()
# The command, with a note of the share of each MLP matrix that it reads from the safetensors.
WATCHED = """
from jaxloop.checkpoint.safetensors_store import SafetensorsStore as Store
from jaxloop.commands.main import main

def watched(store, name, index, dtype=None, read=Store._slice):
    part = read(store, name, index, dtype)
    if "mlp" in name and len(part) > 1:
        print("read", part.size / store.tensors[name].size)
    return part

Store._slice = watched
main()
"""


@pytest.fixture
def source(tmp_path):
    return save_random(tmp_path / "source", num_hidden_layers=4, max_position_embeddings=64)


@contextmanager
def two_hosts(tmp_path, *commands, devices=1, program=WATCHED):
    """Each has its own working folder, so neither sees the other's run folder."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--num-processes", 2]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    with ExitStack() as stack:
        processes = []
        for index, command in enumerate(commands):
            (cwd := tmp_path / f"host{index}").mkdir(exist_ok=True)
            arguments = "-c", program, *command, *meeting, "--process-id", index
            processes.append(stack.enter_context(started(*arguments, cwd=cwd, env=environment)))
        yield processes


def alone(cli, source, tmp_path, *flags):
    cli("count", "--model", source, *FLAGS, "--mesh", "data=1", "--out", "alone", *flags)
    return (tmp_path / "alone/records.jsonl").read_bytes()


@pytest.mark.slow
def test_the_model_axis_across_hosts_which_read_only_their_own_shards(cli, source, tmp_path):
    command = ["count", *FLAGS, "--mesh", "model=2", "--quantize", "int8", "--out", "run"]
    to_orbax(source, tmp_path / "converted")
    models = [tmp_path / "converted", source]
    with two_hosts(tmp_path, *([*command, "--model", model] for model in models)) as processes:
        (code0, table, err), (code1, reads, _) = map(ended, processes)
    assert (code0, code1) == (0, 0), err
    expected = alone(cli, source, tmp_path, "--quantize", "int8")
    assert (tmp_path / "host0/run/records.jsonl").read_bytes() == expected
    assert ("constant" in table, "Gloo" in table) == (True, False)
    assert reads.splitlines() == ["read 0.5"] * 12
    assert not list((tmp_path / "host1").iterdir())


@pytest.mark.slow
def test_the_data_axis_across_hosts_of_which_one_is_killed(cli, source, tmp_path):
    flags = ["--samples", 301]
    command = ["count", "--model", source, *FLAGS, *flags, "--mesh=data=2,model=2", "--out=run"]
    records = tmp_path / "host0/run/records.jsonl"
    with two_hosts(tmp_path, *[[*command, "--batch-size", 2]] * 2, devices=2) as (first, second):
        wait_for_lines(records, 4, first)
        second.kill()
        code, _, err = ended(first)
    assert code != 0
    assert "Another process has stopped" in err or "another task died" in err
    assert records.read_bytes().count(b"\n") < 301

    with two_hosts(tmp_path, command, command, devices=2) as processes:
        assert [ended(process)[0] for process in processes] == [0, 0]
    assert records.read_bytes() == alone(cli, source, tmp_path, *flags)
    assert json.loads(records.with_name("run.json").read_text())["processes"] == 2


TRAIN = """
import os, sys, jax, jaxloop
source, out, last_update, _, address, _, count, _, index = sys.argv[1:]
jax.distributed.initialize(address, int(count), int(index))
examples = [(f"{n} is", " odd" if n % 2 else " even") for n in range(20)]
def on_update(update, metrics):
    print("update", update, flush=True)
    if update == int(last_update):
        os.kill(os.getpid(), 9)
model = jaxloop.load(source, mesh="model=2")
options = {"learn": "layers,inject", "updates": 12, "out": out, "on_update": on_update}
print("trained", jaxloop.train(model, "layer:1:2x2", examples, **options))
"""


@pytest.mark.slow
def test_a_training_that_is_killed_on_two_hosts_resumes_to_the_same_bytes(source, tmp_path):
    def outputs(*arguments):
        with two_hosts(tmp_path, *[[source, *arguments]] * 2, program=TRAIN) as processes:
            return [re.findall("(?:update|trained) .*", ended(host)[1]) for host in processes]

    whole, _ = outputs("whole", 0)
    assert outputs("broken", 5)[0] == whole[:5]
    assert outputs("broken", 0) == [whole[4:]] * 2
    for name in ("layers.safetensors", "inject.safetensors"):
        first, second = (load_file(tmp_path / f"host0/{run}/{name}") for run in ("whole", "broken"))
        assert save(first) == save(second)
    assert not list((tmp_path / "host1").iterdir())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "command",
    [
        "sweep --within 1:3",
        "tune --updates 3",
        "tune --updates 3 --learn map,layers",
        "search --spans 1 --budget 2000",
    ],
)
def test_a_search_across_hosts(cli, source, tmp_path, command):
    flags = "--task parity --lengths 5 --samples 16 --raw --max-new-tokens 1 --out run".split()
    arguments = [*command.split(), "--model", source, *flags, "--mesh", "data=2"]
    with two_hosts(tmp_path, arguments, arguments) as processes:
        for code, _, err in map(ended, processes):
            assert code == 0, err
    cli(*arguments)
    name = f"run/{arguments[0]}.json"
    one, two = (json.loads((cwd / name).read_text()) for cwd in (tmp_path, tmp_path / "host0"))
    assert (two["best"], two["gain"]) == (one["best"], pytest.approx(one["gain"], abs=1e-4))
    assert not list((tmp_path / "host1").iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        pytest.param(
            ["--model", "../absent"],
            "In process 1 of 2: There is no folder '../absent'",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            ["--model", "../retrained"],
            "Process 1 has a checkpoint of fingerprint",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            ["--seed", "1"],
            "Process 1 has seed 1, and process 0 has 0",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_host_that_differs_ends_both_with_the_cause(source, tmp_path, flags, message):
    retrained = shutil.copytree(source, tmp_path / "retrained")
    edit_tensors(retrained, lambda tensors: tensors["model.norm.weight"].mul_(1.01))
    command = ["count", "--model", source, *FLAGS]
    with two_hosts(tmp_path, command, command + flags) as processes:
        for code, _, err in map(ended, processes):
            assert (code, message in err) == (2, True), err
    assert not list(tmp_path.glob("host*/*"))


IN_MEMORY = """
import sys
import jax, jaxloop
from eval import evaluate
from jaxloop.commands.cluster import cluster

source, _, address, _, _, _, index = sys.argv[1:]
with cluster(address, 2, int(index), distributed=False):
    model = jax.tree.map(lambda array: 2 * array, jaxloop.load(source, mesh="model=2"))
    loop = jaxloop.Schedule.parse("block:1:3x3@halt=0.5@cache=first", 4)
    loop = loop.with_update(lambda x, gx, carry, k: ((x + gx) / 2, carry))
    rows = [{"prompt": "a", "answer": "b"}]
    print(evaluate(model, rows, methods="loop", loops=loop, raw=True).rows[0].mean_passes)
    jaxloop.save(model, "../saved")
"""


@pytest.mark.exhaustive
def test_a_model_in_memory_is_evaluated_and_saved_across_hosts(source, tmp_path):
    with two_hosts(tmp_path, [source], [source], program=IN_MEMORY) as processes:
        results = list(map(ended, processes))
    assert [code for code, _, _ in results] == [0, 0], results
    (passes,) = {float(out.splitlines()[-1]) for _, out, _ in results}
    assert 2 <= passes <= 3
    ours, theirs = (reference.load(folder).state_dict() for folder in (tmp_path / "saved", source))
    assert all(ours[name].equal(2 * tensor) for name, tensor in theirs.items())


LIBRARY = """
import json, sys
import jax, jaxloop
from convert.to_orbax import to_orbax
from jaxloop.commands.cluster import cluster
from jaxloop.devices.hosts import from_first, to_host

source, _, address, _, _, _, index = sys.argv[1:]
with cluster(address, 2, int(index), distributed=False):
    from_first(lambda: to_orbax(source, "../converted"))
    model = jaxloop.load("../converted", mesh="data=2")
    ids = model([[1, 2], [3, 4]]).argmax(-1)
    print(json.dumps([to_host(model(ids).argmax(-1)).tolist(), jaxloop.score(model, [[1]], [[2]])]))
    try:
        jaxloop.generate(model, [[int(index)]])
    except jaxloop.InputError as error:
        print(error)
"""


@pytest.mark.exhaustive
def test_the_library_across_hosts_after_one_has_converted(source, tmp_path):
    theirs = reference.load(source)
    ids = reference.logits(theirs, [[1, 2], [3, 4]]).argmax(-1)
    expected = float(jax.nn.log_softmax(reference.logits(theirs, [[1]]))[0, 0, 2])
    with two_hosts(tmp_path, [source], [source], program=LIBRARY) as processes:
        for code, out, err in map(ended, processes):
            assert code == 0, err
            results, refusal = out.splitlines()
            chosen, (score,) = json.loads(results)
            assert chosen == reference.logits(theirs, ids).argmax(-1).tolist()
            assert score == pytest.approx(expected, rel=1e-4)
            assert refusal.startswith("Process 1 has prompts of checksum")


def test_only_the_distributed_flag_asks_jax_to_detect_a_cluster(monkeypatch):
    calls = []

    def initialize(**arguments):
        calls.append(arguments)
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    with cluster(None, None, None, distributed=False):
        assert not calls
    for flags in [("127.0.0.1:1", 2, 1, False), (None, None, None, True)]:
        with pytest.raises(InputError, match="detected no cluster"), cluster(*flags):
            pass
    assert [call.get("cluster_detection_method") for call in calls] == ["deactivate", None]
    assert calls[0]["coordinator_bind_address"] == "127.0.0.1:1"


def test_a_port_in_use_is_refused(cli):
    with socket.create_server(("127.0.0.1", 0)) as used:
        address = f"127.0.0.1:{used.getsockname()[1]}"
        result = cli("count", "--coordinator", address, "--num-processes", 2, "--process-id", 0)
    assert (result.code, f"cannot listen on {address}" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("host", "resolved", "chosen", "listens"),
    [
        ("node0", "127.0.1.1", None, None),
        ("node0", "127.0.1.1", "192.0.2.7:1234", "192.0.2.7:1234"),
        ("node0", "192.0.2.7", None, "node0:1234"),
        ("localhost", "127.0.0.1", None, "localhost:1234"),
    ],
)
def test_a_name_that_means_loopback_only_here_stops_the_run(
    monkeypatch, host, resolved, chosen, listens
):
    """No socket is opened."""
    found, initialize = [(socket.AF_INET, 0, 0, "", (resolved, 1234))], Mock(side_effect=ValueError)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: found)
    monkeypatch.setattr(socket, "create_server", Mock())
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    if chosen:
        monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", chosen)
    with pytest.raises(InputError) as error, cluster(f"{host}:1234", 2, 0, distributed=False):
        pass
    bound = [call.kwargs["coordinator_bind_address"] for call in initialize.call_args_list]
    assert bound == ([listens] if listens else [])
    assert ("JAX_COORDINATOR_BIND_ADDRESS" in str(error.value)) == (listens is None)
