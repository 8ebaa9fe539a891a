"""What commit ce521e9 released keeps working.

That commit gave interface.json and wrote stored.zip: a converted model of two random layers, a
tuning and a trace of it, and what the tuned schedule made of one prompt. Commit 8fa1528 wrote
tunings.zip, of that model: a finished LoRA, and maps and scales that were interrupted.
"""

import inspect
import json
import shutil
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
from typer.main import get_command

import jaxloop
from eval.tasks.catalogue import TASKS
from jaxloop.commands import main

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "interface.json").read_text())
# These now default to None, which finds the released value for any input that the release took.
CHOSEN_BY_THE_INPUT = {
    "layer",
    "loop",
    "methods",
    "prompt_column",
    "answer_column",
    "match",
    "recipe",  # its learning rate
}


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_every_released_call_still_fits_its_signature(name):
    """A released parameter is `name` or `name=default`, after * if it is keyword-only."""
    signature = inspect.signature(resolve_name(name))
    required = []
    for position, text in enumerate(RELEASED["signatures"][name]):
        key, optional, default = text.lstrip("*").partition("=")
        now = signature.parameters[key]
        assert (now.kind == now.VAR_KEYWORD) == text.startswith("**")
        if not text.startswith("*"):
            assert list(signature.parameters)[position] == key
            assert now.kind == now.POSITIONAL_OR_KEYWORD
        if optional and key not in CHOSEN_BY_THE_INPUT:
            assert repr(now.default) == default
        if not optional and not text.startswith("**"):
            required.append(key)
    signature.bind(**dict.fromkeys(required))


def test_the_released_tasks_and_error():
    assert set(TASKS) >= {"counting", "parity", "addition", "pointers", "recall"}
    assert issubclass(jaxloop.InputError, ValueError)


def test_every_released_flag_is_there_and_of_the_same_kind(monkeypatch):
    apps = []
    monkeypatch.setattr(main, "run_app", lambda app, _: apps.append(app))
    main.main()
    commands = get_command(apps[0]).commands
    for name, released in RELEASED["commands"].items():
        now = {
            flag: "switch" if getattr(p, "is_flag", False) else "repeats" if p.multiple else "value"
            for p in commands[name].params
            for flag in (*p.opts, *p.secondary_opts)
        }
        repeatable = {flag: now[flag] for flag in ("--task", "--data") if flag in released}
        assert (released | repeatable).items() <= now.items(), name


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(HERE / "stored.zip", tmp_path)
    return tmp_path


def test_a_converted_folder_and_a_schedule_file_give_the_released_results(stored):
    model, schedule = (
        jaxloop.load(stored / "converted", mesh="data=1"),
        stored / "tune/schedule.json",
    )
    prompt, continuation, score, reply = json.loads((stored / "results.json").read_text()).values()
    assert jaxloop.score(model, [prompt], [continuation], schedule=schedule) == pytest.approx(
        [score]
    )
    assert jaxloop.generate(model, [prompt], schedule=schedule, max_new_tokens=4) == [reply]


@pytest.mark.parametrize(
    "command",
    [
        "tune --data rows.jsonl --match exact --max-new-tokens 3 --updates 2 "
        "--loop layer:0:1x2@step=0.5@anchor=0.25",
        "trace Hi --loop model:x2",
    ],
)
def test_a_run_folder_opens_and_is_found_complete(cli, stored, command):
    name, *flags = command.split()
    logs = {path: path.read_bytes() for path in (stored / name).glob("*.jsonl")}
    assert cli("report", name).code == 0
    again = cli(name, *flags, "--model", "converted", "--raw", "--mesh", "data=1", "--out", name)
    assert (again.code, "Loading" in again.err) == (0, False)
    assert {path: path.read_bytes() for path in logs} == logs


@pytest.mark.slow
def test_released_trainings_open_or_resume_and_keep_their_control(cli, stored):
    shutil.unpack_archive(HERE / "tunings.zip", stored)
    tune = "tune --model converted --task parity --lengths 5 --samples 12 --raw --max-new-tokens 1"
    tune += " --mesh data=1 --loop layer:0:1x2 --updates 4 --update-items 2"
    logs = {path: path.read_bytes() for path in (stored / "lora").glob("*.jsonl")}
    again = cli(*tune.split(), "--learn=lora", "--rank=1", "--out=lora")
    assert (again.code, "Loading" in again.err, cli("report", "lora").code) == (0, False, 0)
    assert {path: path.read_bytes() for path in logs} == logs
    assert cli("generate", "Hi", "--model=converted", "--loop=lora/schedule.json").code == 0

    resumed = cli(*tune.split(), "--learn=map", "--rank=1", "--out=map")
    assert (resumed.code, "The loop carries on after update 2" in resumed.err) == (0, True)
    (control,) = jaxloop.Schedule.parse(stored / "map/control.json", 2).weights
    assert (control.kind, control.layers) == ("map", (0, 1))

    assert "The control carries on after update 2" in cli(*tune.split(), "--out=scales").err
    ours, whole = (
        json.loads((stored / name).read_text())
        for name in ("scales/schedule.json", "whole-scales.json")
    )
    np.testing.assert_allclose(ours["scales"], whole["scales"], atol=1e-4)
