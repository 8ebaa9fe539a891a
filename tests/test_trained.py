"""Trained weights: SmolLM2 in Qwen2's format, and any model named in JAXLOOP_PARITY_MODEL."""

import json
import os
import shutil

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import jaxloop
from eval.methods import Style
from eval.prose import PROSE
from eval.search.scorer import opened
from eval.search.trial import Trial
from eval.tasks.counting import Counting
from eval.tasks.data import Data
from jaxloop.checkpoint.manifest import is_converted
from jaxloop.checkpoint.safetensors_store import SafetensorsStore
from jaxloop.checkpoint.source import Source
from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.commands.cluster import cluster
from jaxloop.defaults import SMALL_MODEL
from jaxloop.devices.hosts import to_host
from jaxloop.devices.sharding import mesh_text
from tests import reference
from tests.checkpoints import edit_json
from tests.eval.folders import write_rows
from tests.processes import python
from tests.reference import distance

pytestmark = pytest.mark.trained

_UNLESS_ASKED = () if "JAXLOOP_PARITY_MODEL" in os.environ else pytest.mark.slow
TEXT = "A river carries stones down from the hills, and in 3 or 4 centuries it wears them round."


def layer_loop(layers):
    """The path of `layer:25%:50%x2`."""
    return sorted([*range(layers), *range(layers // 4, layers // 2)])


@pytest.fixture(scope="module")
def as_qwen(tmp_path_factory):
    """SmolLM2 with Qwen2's config and zero biases, which is the same function."""
    source = Source.find(SMALL_MODEL)
    source.fetch(["model.safetensors"])
    folder = shutil.copytree(source.folder, tmp_path_factory.mktemp("smol") / "qwen2")
    tensors = load_file(source.folder / "model.safetensors")
    for name, weight in list(tensors.items()):
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            tensors[name.replace("weight", "bias")] = torch.zeros_like(weight[:, 0])
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    edit_json(folder / "config.json", model_type="qwen2", architectures=["Qwen2ForCausalLM"])
    return folder


@pytest.fixture(scope="module")
def hosts():
    """JAXLOOP_PARITY_HOSTS is `HOST:PORT N I`: a command's three flags for several hosts."""
    address, count, index = os.environ.get("JAXLOOP_PARITY_HOSTS", "").split() or [None] * 3
    with cluster(address, count and int(count), index and int(index), distributed=False):
        yield


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=_UNLESS_ASKED)])
def test_parity(hosts, dtype):
    """At r = 1 and looped. The reference holds one matrix at a time, so any size can be checked."""
    name = os.environ.get("JAXLOOP_PARITY_MODEL")
    is_simulated = jax.default_backend() == "cpu" and jax.process_count() == 1  # each with a copy
    mesh = os.environ.get("JAXLOOP_PARITY_MESH", None if name and not is_simulated else "data=1")
    source, quantize = Source.find(name or SMALL_MODEL), os.environ.get("JAXLOOP_PARITY_QUANTIZE")
    if is_converted(source.folder):
        pytest.fail("transformers cannot read a converted folder. Give its source.", pytrace=False)
    if source.adapter or SafetensorsStore(source).is_renamed:
        remedy = "Write it with jaxloop export --loop none, and give that."
        pytest.fail(f"The reference reads only plain checkpoints. {remedy}", pytrace=False)
    try:
        ours = jaxloop.load(source, dtype=dtype, mesh=mesh, quantize=quantize)
    except jaxloop.InputError as error:
        if dtype == "float32" and "the weights need" in str(error):
            pytest.skip(str(error))
        raise
    prompt, layers = jaxloop.load_tokenizer(source).encode(TEXT), ours.config.num_layers
    weights = {"prepare": getattr(reference, f"rounded_to_{quantize}")} if quantize else {}

    for schedule, path in {"layer:25%:50%x1": None, "layer:25%:50%x2": layer_loop(layers)}.items():
        (reply,) = jaxloop.generate(
            ours, [prompt], schedule=schedule, max_new_tokens=8, stop_ids=()
        )
        ids = [prompt + reply]
        exact = reference.logits(reference.streamed(source.folder, path, **weights), ids)
        found, allowed = distance(to_host(ours(ids, schedule=schedule)), exact), reference.TOLERANCE
        line = f"{source.name}, {mesh_text(ours.mesh)}, {schedule}: {dtype} {found:.1e}"
        choices = exact[0, len(prompt) - 1 : -1]
        gap = np.max((choices.max(-1) - choices[range(8), reply]) / choices.std(-1))
        if dtype == "bfloat16":
            half = reference.streamed(source.folder, path, torch.bfloat16, **weights)
            theirs = distance(reference.logits(half, ids), exact)
            line, allowed = f"{line}, PyTorch's {theirs:.1e}", 1.5 * theirs
        print(f"\n{line}")
        assert found <= allowed
        assert gap == 0 if dtype == "float32" else gap < 0.5  # in bfloat16 a near tie may flip


@pytest.mark.exhaustive
def test_what_quantising_adds_to_the_loss_on_a_page_of_prose():
    ids = jaxloop.load_tokenizer(SMALL_MODEL).encode(PROSE)
    losses = {}
    for quantize in (None, "int8", "int4"):
        model = jaxloop.load(SMALL_MODEL, dtype="float32", mesh="data=1", quantize=quantize)
        for schedule in ("none", "layer:25%:50%x2"):
            (total,) = jaxloop.score(model, [ids[:1]], [ids[1:]], schedule=schedule)
            losses.setdefault(schedule, []).append(-total / len(ids[1:]))
    print(f"\nNats a token over {len(ids)} tokens, in float32, int8 and int4: {losses}")
    for exact, int8, int4 in losses.values():
        assert exact != int8 < 1.01 * exact < int4 < 1.15 * exact


def test_tokenizer_json_is_the_authority_and_each_letter_is_a_token(as_qwen):
    tokenizer = jaxloop.load_tokenizer(as_qwen)
    assert tokenizer.tokenize("x  1") == ["x", "ĠĠ", "1"]
    chat, task = Chat(tokenizer), Counting()
    sizes = {
        len(chat.encode(chat.prompt(task.template(Style.ANSWER).format(input=task.shown(item)))))
        - length
        for length in (30, 45)
        for item in task.items(length)
    }
    assert len(sizes) == 1


@pytest.mark.usefixtures("optimising_processes")
@pytest.mark.slow
def test_convert_then_count_gives_transformers_replies(as_qwen, tmp_path):
    python("-m", "convert", as_qwen, "converted", cwd=tmp_path)
    flags = "--lengths 30 --samples 2 --cot-tokens 24 --dtype float32 --out run".split()
    table = python("-m", "eval.counting", "--model", "converted", *flags, cwd=tmp_path)
    assert "layer:7:15x2" in table

    records = list(map(json.loads, (tmp_path / "run/records.jsonl").read_text().splitlines()))
    assert len(records) == 6
    tokenizer = Tokenizer.from_file(str(as_qwen / "tokenizer.json"))
    plain, looped = reference.load(as_qwen), reference.load(as_qwen, layer_loop(30))
    methods = {"baseline": (plain, 16), "layer:7:15x2": (looped, 16), "cot": (plain, 24)}
    for record in records:
        theirs, token_limit = methods[record["method"]]
        ids = reference.greedy(theirs, tokenizer.encode(record["prompt"]).ids, token_limit, [2])
        assert record["reply"] == tokenizer.decode(ids)


@pytest.mark.slow
def test_a_search_scores_an_answer_after_a_space_if_the_model_would_write_one(tmp_path):
    theirs, model = reference.load(Source.find(SMALL_MODEL).folder), jaxloop.load(SMALL_MODEL)
    encode = jaxloop.load_tokenizer(SMALL_MODEL).encode
    for name, sign, gap in (("spaced", " =", " "), ("tight", "=", "")):
        sums = [(f"1 + 2{sign}{gap}3\n{n} + 1{sign}", str(n + 1)) for n in range(4)]
        trial = Trial.prepare(Data(write_rows(tmp_path / f"{name}.jsonl", sums)), model, raw=True)
        with opened(trial, "sweep", tmp_path / name, None, {}) as scorer:
            scorer.fill([trial.plain], [0])
        expected = reference.log_probability(theirs, encode(sums[0][0]), encode(f"{gap}1"))
        assert scorer.table.mean("none", [0]) == pytest.approx(float(expected), abs=1e-3)
