import json
import os
import re
import subprocess
import sys

import pytest

import jaxloop
from tests.checkpoints import QWEN_7B, QWEN_72B
from tests.processes import python


@pytest.mark.parametrize(
    "command",
    """count eval paper report search sweep tune trace convert export lm-eval generate chat serve
    plan""".split(),
)
def test_each_command_has_a_help_page_with_an_example(cli, command):
    assert f"│ {command} " in cli("--help").out
    result = cli(command, "--help")
    assert result.code == 0
    assert "Example" in result.out


def test_help_pages_have_headings(cli):
    assert re.search(r"Search for one[^╰]*│ search [^╰]*│ sweep [^╰]*│ tune ", cli("--help").out)
    headings = re.findall(r"^╭─ (\w[\w ]+) ─", cli("eval", "--help").out, re.M)
    assert headings[1:3] + headings[-2:] == ["The model", "The task", "Devices", "Several hosts"]


def test_the_version(cli):
    assert cli("--version").out == f"jaxloop {jaxloop.__version__}\n"


REFUSED = """
import sys
from jaxloop.commands.main import main
_, model, *commands = sys.argv
for command in commands:
    sys.argv = ["jaxloop", *command.split(), "--model", model]
    try:
        main()
    except SystemExit as exit:
        print(exit.code, sorted({"jax", "transformers"} & set(sys.modules)))
"""


def test_a_bad_flag_is_refused_before_the_slow_imports(saved):
    commands = [
        "count --dtype float16",
        "count --layout flat",
        "count --mesh 2x4",
        "count --quantize int2",
        "count --out gs://bucket/run",
        "count --loop block:3x2",
        "generate Hi --top-p 2",
        "generate Hi --loop block:3x2",
        "plan --loop block:3x2",
    ]
    found = python("-c", REFUSED, saved(), *commands).splitlines()
    assert dict(zip(commands, found, strict=True)) == dict.fromkeys(commands, "2 []")


COMPILES = """
from jaxloop.commands.app import run_alone

def command():
    import jax
    jax.jit(jax.numpy.sin)(1.0)

run_alone(command, "name", "")
"""


@pytest.mark.parametrize("used", ["jaxloop/compiled", "theirs"])
@pytest.mark.slow
def test_a_command_keeps_compiled_programs_unless_the_user_does(monkeypatch, tmp_path, used):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "true")
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "theirs"))
    if used != "theirs":
        monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    python("-c", COMPILES)
    assert {file.parent for file in tmp_path.rglob("*-cache")} == {tmp_path / used}


INTERRUPTED = """
import os, signal, time
from jaxloop.commands.app import run_alone

def command():
    print("\\u4f60", flush=True)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(60)

run_alone(command, "name", "")
"""


def test_any_character_prints_in_any_locale_and_ctrl_c_ends_a_command_quietly():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = subprocess.run(
        [sys.executable, "-c", INTERRUPTED], env=environment, capture_output=True
    )
    assert (result.returncode, result.stdout) == (130, b"\\u4f60\n")
    assert result.stderr == b"\nInterrupted. Run the same command to finish.\n"


def test_plan_needs_only_a_config_and_no_devices(cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_7B))
    flags = "--dtype bfloat16 --mesh data=16,model=4 --batch-size 160 --prompt-tokens 240".split()
    result = cli("plan", "--model", tmp_path, *flags)
    assert "7,615,616,512 parameters" in result.out
    assert "data=16,model=4" in result.out
    assert "Path of layer:7:14x2: 0:7 (7)x2 (8)x2 ... (12)x2 (13)x2 14:28\n" in result.out
    # A quarter of 15.2 GB, and keys and values for 35 steps, 10 rows, 1 head and 256 tokens.
    cache = 2 * 35 * 10 * 256 * 128 * 2
    assert f"layer:7:14x2 35 3.8 GB {cache / 1e6:.1f} MB" in " ".join(result.out.split())


@pytest.mark.parametrize(
    ("flags", "mesh", "weights", "fits"),
    [
        ("--device-memory 141", "data=1,model=1", "145.4 GB", "no"),
        ("--device-memory 141 --quantize int8", "data=1,model=1", "72.7 GB", "yes"),
        ("--device-memory 80 --devices 8", "data=2,model=4", "36.4 GB", "yes"),
        ("--device-memory 80 --devices 8 --batch-size 3000", "data=2,model=4", "36.4 GB", "no"),
        ("--platform TPU --device-memory 32 --devices 32", "data=4,model=8", "18.2 GB", "yes"),
    ],
)
def test_plan_for_hardware_that_is_not_attached(cli, tmp_path, flags, mesh, weights, fits):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_72B))
    out = " ".join(cli("plan", "--model", tmp_path, *flags.split()).out.split())
    assert f"Mesh: {mesh}," in out
    assert re.search(rf"layer:20:40x2 100 {weights} .*FLOP {fits} \d+ Memory", out)


def planned(cli, tmp_path, config, flags):
    """The plain model's row, and the whole output."""
    (tmp_path / "config.json").write_text(json.dumps(config))
    out = cli("plan", "--model", tmp_path, *flags.split()).out
    return " ".join(re.search(r"\nnone .*", out)[0].split()), out


def test_plan_bounds_the_time_by_a_devices_bandwidth_and_its_matmul_rate(cli, tmp_path):
    """By hand: a pass reads 7.07 billion weights, and a token takes 13.05 GFLOP in the layers."""
    row, out = planned(cli, tmp_path, QWEN_7B, "--device H100 --max-new-tokens 1000")
    assert float(re.search(r"FLOP ([\d.]+) s yes", row)[1]) == pytest.approx(
        1000 * 2 * 7.07e9 / 3.35e12, rel=0.01
    )
    assert "is a bound" in out
    assert "may use 72.0 GB" in out
    flags = "--device v6e --mesh data=2,model=2 --batch-size 4000 --max-new-tokens 1"
    row, out = planned(cli, tmp_path, QWEN_7B, flags)
    assert float(re.search(r"FLOP ([\d.]+) s", row)[1]) == pytest.approx(
        4000 * 192 * 13.05e9 / 4 / 918e12, rel=0.01
    )
    assert "may use 32.0 GB" in out


def test_with_learn_it_is_the_training_that_must_fit(cli, tmp_path):
    flags = "--device h100 --quantize int4 --batch-size 32"
    assert " yes " in planned(cli, tmp_path, QWEN_72B, flags)[0]
    row, _ = planned(cli, tmp_path, QWEN_72B, f"{flags} --learn lora")
    assert float(re.search(r"([\d.]+) GB no ", row)[1]) > 72


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", ""], "empty"),
        (["generate", "\udcff"], "not valid Unicode"),
        (["generate", "x" * 2048], "limit of 2048"),
        (["generate", "Hi", "--top-p", "2"], "top_p"),
        (["generate", "Hi", "--loop", "block:5:2x2"], "'block:5:2x2'"),
        (["plan", "--loop", "layer:0:9x2"], "'layer:0:9x2'"),
        (["plan", "--mesh", "2x4"], "'2x4'"),
        (["plan", "--platform", "h100"], "'h100'"),
        (["plan", "--device", "h900"], "a100 or h100"),
        (["plan", "--device", "h100", "--platform", "tpu"], "Leave out --platform"),
        (["paper", "--device", "h100"], "Add --dry-run"),
        (["plan", "--device-memory", "80e9"], "in GB"),
        (["plan", "--rank", "8"], "Give --learn"),
        (["plan", "--devices", "8"], "Give --device-memory"),
        (["plan", "--devices", "8", "--mesh", "model=4"], "does not have 8 devices"),
        (["plan", "--prompt-tokens", "5000"], "limit of 2048"),
    ],
)
def test_bad_input_exits_2_before_any_weights_are_read(cli, folder, arguments, message):
    (folder / "model.safetensors").unlink()
    result = cli(*arguments, "--model", folder)
    assert (result.code, result.out) == (2, "")
    assert message in result.err
