"""Choices that are scored, and where replies stop, against transformers."""

import json

import numpy as np
import pytest
from scipy.special import log_softmax
from tokenizers import Tokenizer

from eval.tasks import decoding
from jaxloop.engine.requests import Completion
from tests import reference
from tests.checkpoints import TEMPLATE, edit_json
from tests.eval.folders import lines, summary, write_rows

CHOICES = ["a", "bbb", "cc"]
QUIZ = [
    {"question": f"{n}?", "choices": CHOICES[: 2 + n % 2], "answer": "AB"[n % 3 % 2]}
    for n in range(10, 22)
]


@pytest.fixture
def quiz(tmp_path):
    (tmp_path / "quiz.json").write_text(json.dumps(QUIZ))
    return tmp_path / "quiz.json"


@pytest.fixture(scope="module")
def tokenizer(saved):
    return Tokenizer.from_file(f"{saved()}/tokenizer.json")


def scores(model, tokenizer, prompt, answers):
    ids = tokenizer.encode(prompt).ids
    return [float(reference.log_probability(model, ids, tokenizer.encode(a).ids)) for a in answers]


@pytest.mark.parametrize("match", ["letter", "likelihood"])
def test_the_likeliest_choice_is_the_answer(cli, saved, tokenizer, quiz, tmp_path, match):
    flags = ["--data", quiz, "--match", match, "--methods", "loop", "--loop", "model:x2", "--raw"]
    command = ["eval", "--model", saved(), *flags, "--mesh", "data=1", "--out", "run"]
    assert cli(*command).code == 0
    theirs, normalised = reference.load(saved(), reference.PATHS["model:x2"]), []
    for record, row in zip(lines(tmp_path / "run/records.jsonl"), QUIZ, strict=True):
        answers = row["choices"] if match == "likelihood" else "ABC"[: len(row["choices"])]
        expected = scores(theirs, tokenizer, record["prompt"], [f" {answer}" for answer in answers])
        best, right = "ABC"[np.argmax(expected)], row["answer"]
        assert record["scores"] == pytest.approx(expected, rel=1e-4)
        assert (record["prediction"], record["target"]) == (best, right)
        assert record["correct"] is (best == right)
        normalised.append("ABC"[np.argmax(np.divide(expected, [*map(len, answers)]))] == right)
    shown = summary(tmp_path / "run")[0]["acc_norm"]
    assert shown == (str(np.mean(normalised)) if match == "likelihood" else "")

    assert "shots 0, not 1" in cli(*command, "--shots", 1).err
    quiz.write_text(json.dumps([QUIZ[0] | {"choices": ["a", "edited"]}]))
    assert "whose item 0 is" in cli(*command).err


def test_a_search_scores_and_trains_the_right_choices_share(cli, saved, tokenizer, quiz, tmp_path):
    flags = ["--data", quiz, "--match", "likelihood", "--raw", "--mesh", "data=1", "--out", "run"]
    flags += ["--loop", "block:2:5x2", "--updates", 1, "--update-items", 6, "--batch-size", 8]
    assert cli("tune", "--model", saved(), *flags).code == 0
    plain, found = reference.load(saved()), json.loads((tmp_path / "run/tune.json").read_text())
    shares = [
        log_softmax(scores(plain, tokenizer, row["question"], [f" {c}" for c in row["choices"]]))[
            "AB".index(row["answer"])
        ]
        for row in QUIZ
    ]
    stored = {
        id: score
        for row in lines(tmp_path / "run/scores.jsonl")
        if (row["schedule"], row["temperature"]) == ("none", None)
        for id, score in zip(row["ids"], row["scores"], strict=True)
    }
    assert stored == pytest.approx({id: shares[id] for id in found["heldout_ids"]}, abs=1e-3)
    loss = -np.mean([shares[id] for id in found["search_ids"]])
    assert lines(tmp_path / "run/training.jsonl")[1]["losses"] == pytest.approx([loss], abs=1e-3)
    assert json.loads((tmp_path / "run/schedule.json").read_text())["confirmed"] is False


def test_a_stop_string_ends_a_reply_whatever_the_batch(cli, saved, tokenizer, tmp_path):
    prompts = [f"{n}^{n}" for n in range(100, 106)]
    data = write_rows(tmp_path / "rows.jsonl", [(prompt, "x") for prompt in prompts])
    flags = ["--data", data, "--raw", "--methods", "baseline", "--max-new-tokens", 20]
    plain = reference.load(saved())
    whole = [reference.greedy(plain, tokenizer.encode(p).ids, 20, (256, 258)) for p in prompts]
    stop = next(id for id in whole[0][2:] if id < 94)
    flags += ["--stop", tokenizer.decode([stop]), "--stop", "never", "--mesh", "data=1"]
    assert cli("eval", "--model", saved(), *flags, "--out", "run").code == 0
    for record, ids in zip(lines(tmp_path / "run/records.jsonl"), whole, strict=True):
        kept = ids[: ids.index(stop)] if stop in ids else ids
        assert (record["reply"], record["new_tokens"]) == (tokenizer.decode(kept), len(kept))
        assert record["finish"] == ("length" if len(kept) == 20 else "stop")
    assert "with stop" in cli("eval", "--model", saved(), *flags[:7], "--out", "run").err


@pytest.fixture
def replying(cli, folder, tokenizer, tmp_path, monkeypatch):
    """Runs `jaxloop eval` on a model that gives this reply, as far as its stop ids let it."""

    def replying(reply, *flags, rows=(("1 + 1?", "2"), ("3 + 4?", "7"))):
        def generate(model, prompts, *, max_new_tokens, stop_ids, **_):
            ids = tokenizer.encode(reply).ids[:max_new_tokens]
            end = next((at for at, id in enumerate(ids) if id in stop_ids), len(ids))
            return [dict.fromkeys(range(len(prompts)), Completion(ids[:end]))]

        monkeypatch.setattr(decoding, "generate_each", generate)
        data = write_rows(tmp_path / "rows.jsonl", rows)
        flags = ["--data", data, "--match", "numeric", "--methods", "baseline", *flags]
        result = cli("eval", "--model", folder, *flags, "--mesh", "data=1", "--out", "run")
        return result, lines(tmp_path / "run/records.jsonl")[-1]

    return replying


@pytest.mark.parametrize("prompt", ["{input}", "Sum: {input}\nResult:"])
def test_with_shots_the_next_example_ends_a_reply(replying, prompt):
    invented = " 7\n\n" + prompt.replace("{input}", "5 + 5") + " = 10"
    _, record = replying(invented, "--raw", "--shots", 1, "--prompt", prompt)
    assert (record["reply"], record["finish"], record["correct"]) == (" 7", "stop", True)


def test_an_end_of_turn_that_only_the_template_names_ends_a_reply(replying, folder):
    edit_json(folder / "config.json", eos_token_id=256)
    edit_json(folder / "generation_config.json", eos_token_id=256)
    edit_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    assert replying("7<|im_end|> 8 9")[1]["reply"] == "7"


@pytest.mark.parametrize(("reply", "answer"), [("first take 7", None), ("3.\n</think>\n7\n8", 7)])
def test_a_template_that_always_thinks(replying, folder, reply, answer):
    (folder / "chat_template.jinja").write_text(TEMPLATE + "<think>\n")
    result, record = replying(reply, "--stop", "\n", "--max-new-tokens", 12 + 4 * bool(answer))
    assert (record["prediction"], "cannot answer without thinking" in result.err) == (answer, True)


def test_a_reply_prefix_with_a_marker_points_to_the_reply(replying):
    result, record = replying(" 7, from 3 and 4", "--reply-prefix", "The answer is")
    assert (record["reply"], record["correct"]) == (" 7, from 3 and 4", True)
    assert "  | The answer is\nIts target is '2', under --match numeric." in result.err
