"""The text that the model gets: choices, shots, and the joint between a prompt and its answer."""

import json

import pytest

from eval.experiment import Experiment
from eval.methods import Style
from eval.search.trial import Trial
from eval.tasks.addition import Addition
from eval.tasks.data import Data
from tests.eval.folders import write_rows

QUIZ = [
    {"question": q, "choices": ["red", "blue"], "answer": "B"} for q in ("Sky?", "Sea?", "Ink?")
]
WORKED = [{"question": f"{n} + 1?", "answer": f"Add one.\n#### {n + 1}"} for n in (1, 2)]


@pytest.fixture
def data(tmp_path):
    def data(rows, **options):
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        return Data(tmp_path / "rows.json", **options)

    return data


def first_prompts(experiment):
    item = next(experiment.items(experiment.task.lengths[0]))
    return [experiment.prompt(style, item) for style in (Style.ANSWER, Style.REASON)]


def texts(trial, id):
    prompts, answers = trial.pairs([id])
    return [trial.experiment.chat.decode(ids) for ids in (prompts[0], *answers)]


@pytest.mark.parametrize(
    ("prompt", "answer", "joined"),
    [
        ("The capital of France is ", "Paris", ["The capital of France is", " Paris"]),
        ("The capital of France is", "Paris", ["The capital of France is", " Paris"]),
        ("The capital of France is ", " Paris", ["The capital of France is", " Paris"]),
        ("1 + 1 =", "2", ["1 + 1 =", "2"]),
        ("Capital:\n", "Paris", ["Capital:\n", "Paris"]),
        ("首都是", "巴黎", ["首都是", "巴黎"]),
    ],
)
def test_raw_text_is_joined_as_in_training(saved, tmp_path, prompt, answer, joined):
    task = Data(write_rows(tmp_path / "rows.jsonl", [(prompt, answer), ("other", "row")]))
    assert texts(Trial.prepare(task, saved(), raw=True), 0) == joined


@pytest.mark.parametrize(
    ("match", "prompt", "expected"),
    [
        ("letter", None, ["Sky?\nA. red\nB. blue\nAnswer:", " B", " A"]),
        ("likelihood", None, ["Sky?", " blue", " red"]),
        ("likelihood", "Q: {input} A: ", ["Q: Sky? A:", " blue", " red"]),
        ("likelihood", "{input}\n", ["Sky?\n", "blue", "red"]),
    ],
)
def test_a_raw_choice_follows_one_space(saved, data, match, prompt, expected):
    trial = Trial.prepare(data(QUIZ, match=match), saved(), raw=True, prompt=prompt)
    assert texts(trial, 0) == expected


def test_shots_are_turns_with_their_working_only_for_chain_of_thought(saved, data):
    prompts = {"prompt": "{input}", "cot_prompt": "Think: {input}"}
    experiment = Experiment.prepare(data(WORKED, shots=1), saved(), **prompts)
    turns = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    assert first_prompts(experiment) == [
        turns.format("1 + 1?") + "2<|im_end|>\n" + turns.format("2 + 1?"),
        turns.format("Think: 1 + 1?")
        + "Add one.\n#### 2<|im_end|>\n"
        + turns.format("Think: 2 + 1?"),
    ]


def test_under_likelihood_only_chain_of_thought_sees_the_list(saved, data, caplog):
    task = data(QUIZ, match="likelihood", shots=1)
    experiment = Experiment.prepare(task, saved(), raw=True, cot_prompt="{input}\nThink:")
    assert first_prompts(experiment) == [
        "Sky? blue\n\nSea?",
        "Sky?\nA. red\nB. blue\nThink: B\n\nSea?\nA. red\nB. blue\nThink:",
    ]
    assert "no worked solutions" in caplog.text


def test_a_generated_tasks_shots_are_none_of_its_items(saved):
    (shot, *rest), task = Addition([1], 4).items(1), Addition([1], 3, shots=1)
    assert list(task.items(1)) == rest
    prompt = first_prompts(Experiment.prepare(task, saved(), raw=True, methods=["baseline"]))[0]
    assert prompt == f"What is {shot.input}? {shot.target}\n\nWhat is {rest[0].input}?"
