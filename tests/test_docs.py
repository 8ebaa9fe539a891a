"""The docs' examples, with a tiny random model in SmolLM2's place."""

import doctest
import inspect
import json
import re
import runpy
import shlex
import subprocess
from pathlib import Path
from pkgutil import resolve_name

import jax
import jax.numpy as jnp
import pyarrow
import pytest
from flax import nnx
from pyarrow import parquet

import jaxloop
from jaxloop.checkpoint.source import Source
from jaxloop.defaults import SMALL_MODEL
from tests.checkpoints import save_random

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMAND = re.compile(r"(?:jaxloop |python -m (eval\.counting|convert) )(.*?)(?:'$|; done|$)", re.M)
# These commands of the guide need a terminal, a port, the hub or minutes, and have their own tests.
NOT_RUN = {"chat", "serve", "lm-eval", "plan", "check"}
SHORTER = {"search": ["--spans=1", "--budget=5100"], "tune": ["--updates=2", "--samples=8"]}
PUBLIC = [
    *(f"jaxloop:{name}" for name in jaxloop.__all__ if name != "InputError"),
    *(
        f"jaxloop:Model.{name}"
        for name in ("__call__", "hidden_states", "layer", "readouts", "attention_weights")
    ),
    *(f"jaxloop:Model.{name}" for name in ("new_cache", "extend")),
    *(
        f"jaxloop:Schedule.{name}"
        for name in ("parse", "with_passes", "with_scales", "with_update", "with_hook", "save")
    ),
    *"""jaxloop:Block.__call__ eval:read_answer eval.experiment:Experiment.prepare eval.tasks:Task
    eval.tasks.data:Data eval.tasks.harness:HarnessTask eval.trace:prepare
    eval.paper.study:Study.prepare eval.search.trial:Trial.prepare
    eval.search.candidates:Space eval.harness:LoopedLM
    eval:is_right
    eval:evaluate eval.runner:run eval.search.search:search eval.search.sweep:sweep eval.trace:trace
    convert.to_orbax:to_orbax convert.to_safetensors:to_safetensors""".split(),
]


def blocks(page):
    return re.findall(r"```(python|sh)\n(.*?)```", page.read_text().replace("\\\n", ""), re.S)


def commands(text):
    for module, rest in COMMAND.findall(text.replace("cd jaxloop ", "")):
        name = {"": [], "eval.counting": ["count"], "convert": ["convert"]}[module]
        yield name + shlex.split(rest, comments=True)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return save_random(tmp_path_factory.mktemp("tiny"), num_hidden_layers=18, **sizes)


@pytest.fixture
def tiny_for_smollm(cli, tiny, monkeypatch):
    find = Source.find
    monkeypatch.setattr(
        Source, "find", lambda name, *_: find(tiny if "SmolLM2" in str(name) else name)
    )
    monkeypatch.setattr("jax.device_count", lambda: 1)


@pytest.mark.usefixtures("tiny_for_smollm")
@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
@pytest.mark.slow
def test_each_example_runs_to_its_end(script, capsys):
    runpy.run_path(str(script), run_name="__main__")
    ending = "^Reply: " if script.stem == "decode_under_scan" else r"^Next: .*\n.*report\.html$"
    assert re.search(ending, capsys.readouterr().out, re.M)


@pytest.mark.usefixtures("tiny_for_smollm")
def test_the_notebook_runs_to_a_verdict(capsys):
    notebook, scope = ROOT / "examples/quickstart.ipynb", {}
    cells = json.loads(notebook.read_text())["cells"]
    install, *code = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert (notebook.parent / install.split()[-1] / "pyproject.toml").exists()
    for cell in code:
        exec(cell, scope)
    assert re.search("^Accuracy: .* Of 60 items", capsys.readouterr().out, re.M)
    assert "<iframe" in eval(code[-1], scope)._repr_html_()


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_docstring_has_arguments_and_an_example(name):
    assert re.search(r"(Args|Attributes):.*Example:\s+>>>", resolve_name(name).__doc__, re.S)


@pytest.mark.parametrize(
    "name",
    [
        "eval.report:write_report",
        "eval.paper.study:Study.run",
        "eval.search.tune:tune",
        "eval:compare",
    ],
)
def test_a_public_docstring_whose_example_would_be_slow_has_arguments(name):
    assert "Args:" in resolve_name(name).__doc__


@pytest.mark.usefixtures("tiny_for_smollm")
@pytest.mark.parametrize(
    "name",
    [
        n if n.startswith("jaxloop") else pytest.param(n, marks=pytest.mark.exhaustive)
        for n in PUBLIC
    ],
)
@pytest.mark.slow
def test_the_docstrings_examples_hold(name):
    public = resolve_name(name)
    scope = vars(inspect.getmodule(public)) | {
        "jaxloop": jaxloop,
        "jax": jax,
        "jnp": jnp,
        "nnx": nnx,
    }
    scope["model"] = jaxloop.load(SMALL_MODEL)
    test = doctest.DocTestParser().get_doctest(public.__doc__, scope, name, None, None)
    assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.usefixtures("tiny_for_smollm")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
@pytest.mark.slow
def test_the_python_examples_run(page):
    for language, text in blocks(page):
        if language == "python":
            exec(text, {})


def download_arc(path):
    """Stands in for `hf download`, with a few rows in the shape of ARC."""
    choices = {"text": ["red", "tan"], "label": ["A", "B"]}
    rows = [{"question": f"{n}?", "choices": choices, "answerKey": "AB"[n % 2]} for n in range(16)]
    Path(path).parent.mkdir()
    parquet.write_table(pyarrow.Table.from_pylist(rows), path)


@pytest.mark.usefixtures("tiny_for_smollm")
@pytest.mark.slow
def test_the_guide_runs_in_an_empty_folder(cli):
    for language, text in blocks(ROOT / "docs/guide.md"):
        if text.startswith("hf download"):
            download, move = text.splitlines()
            download_arc(download.split()[3])
            subprocess.run(shlex.split(move), check=True)
        elif text.startswith("cat >"):
            subprocess.run(["sh", "-c", text], check=True)
        elif language == "sh":
            for name, *words in commands(text):
                if name not in NOT_RUN:
                    assert cli(name, *words, *SHORTER.get(name, [])).code == 0, (name, words)


def test_every_command_in_the_docs_has_only_flags_that_exist(cli):
    found = [
        c for page in PAGES for kind, text in blocks(page) if kind == "sh" for c in commands(text)
    ]
    helps = {name: cli(name, "--help").out for name in {command[0] for command in found}}
    assert len(helps) == 17
    for name, *words in found:
        flags = {word for word in words if word.startswith("--")}
        assert flags <= set(re.findall(r"--[\w-]+", helps[name])), (name, words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub("```.*?```|`[^`]+`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r'(?:\]\(|src=")(?!http)([^)"#]*)#?([^)"]*)', prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
