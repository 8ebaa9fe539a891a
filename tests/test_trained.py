"""Trained weights: SmolLM2 in Qwen2's format, and any model named in JAXLOOP_PARITY_MODEL."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import jaxloop
from eval.tasks.counting import Counting
from jaxloop.checkpoint.source import Source
from jaxloop.defaults import SMALL_MODEL
from jaxloop.tokenizer import Chat
from tests import reference
from tests.checkpoints import edit_json
from tests.processes import python
from tests.reference import assert_close, distance

pytestmark = pytest.mark.trained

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


@pytest.mark.parametrize("looped", [False, True], ids=["plain", "looped"])
def test_parity(looped):
    name = os.environ.get("JAXLOOP_PARITY_MODEL", SMALL_MODEL)
    ids = jaxloop.load_tokenizer(name).encode(TEXT)
    ours = jaxloop.load(name, dtype="float32", mesh="data=1")
    schedule = "layer:25%:50%x2" if looped else None
    path = layer_loop(ours.config.num_layers) if looped else None
    logits = np.asarray(ours([ids], schedule=schedule))
    replies = jaxloop.generate(ours, [ids], schedule=schedule, max_new_tokens=8, stop_ids=())
    del ours

    theirs = reference.load(name, path)
    exact = reference.logits(theirs, [ids])
    assert_close(logits, exact)
    assert replies == [reference.greedy(theirs, ids, 8)]
    del theirs

    their_half = reference.logits(reference.load(name, path, torch.bfloat16), [ids])
    our_half = jaxloop.load(name, dtype="bfloat16", mesh="data=1")([ids], schedule=schedule)
    print(
        f"\n{name}, {schedule}: float32 {distance(logits, exact):.1e}, bfloat16 "
        f"{distance(our_half, exact):.1e}, PyTorch's bfloat16 {distance(their_half, exact):.1e}"
    )
    assert distance(our_half, exact) <= 1.5 * distance(their_half, exact)


def test_tokenizer_json_is_the_authority_and_each_letter_is_a_token(as_qwen):
    tokenizer = jaxloop.load_tokenizer(as_qwen)
    assert tokenizer.tokenize("x  1") == ["x", "ĠĠ", "1"]
    chat, task = Chat(tokenizer), Counting()
    sizes = {
        len(chat.encode(chat.prompt(task.message(item, reasoning=False)))) - length
        for length in (30, 45)
        for item in task.items(length)
    }
    assert len(sizes) == 1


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
        theirs, budget = methods[record["method"]]
        ids = reference.greedy(theirs, tokenizer.encode(record["prompt"]).ids, budget, [2])
        assert record["reply"] == tokenizer.decode(ids)
