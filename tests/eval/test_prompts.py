"""The text that the model gets: choices, shots, and the joint between a prompt and its answer."""

import json

import pytest
from tokenizers import Tokenizer

from eval import evaluate
from eval.experiment import Experiment
from eval.methods import Style
from eval.search.trial import Trial
from eval.tasks.addition import Addition
from eval.tasks.data import Data
from jaxloop.checkpoint.tokenizer import Chat
from tests.checkpoints import TEMPLATE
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


def turns(*pairs):
    shown = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in pairs)
    return shown + "<|im_start|>assistant\n"


def test_a_template_names_columns_but_never_the_answer_or_latex(saved):
    row = {"Story": "Tom has five red apples.", "q": "How many?", "answer": 5, "x": "!"}
    prompt = r"{story}\n{Q} \boxed{answer} \frac{x}{x} {answer} {other}"
    experiment = Experiment.prepare(
        Data([row], templates=[prompt]), saved(), prompt=prompt, raw=True
    )
    assert first_prompts(experiment) == [
        r"Tom has five red apples.\nHow many? \boxed{answer} \frac{x}{x} {answer} {other}",
        "Tom has five red apples.\nHow many?",
    ]


@pytest.mark.parametrize(
    ("prompt", "shown"),
    [
        ("{question}", "Sky?\nA. red\nB. blue"),
        ("{question} A: {A} B: {B}", "Sky? A: red B: blue"),
        ("Read {passage}\n{input}!", "Read Look up.\nSky?\nA. red\nB. blue!"),
    ],
)
def test_what_a_template_leaves_out(saved, prompt, shown):
    row = {"passage": "Look up.", "question": "Sky?", "A": "red", "B": "blue", "answer": "B"}
    experiment = Experiment.prepare(Data([row]), saved(), prompt=prompt, raw=True)
    assert first_prompts(experiment)[0] == shown


def test_a_few_answers_that_recur_are_named(saved):
    task = Data([{"question": f"Is {n} odd?", "answer": bool(n % 2)} for n in range(4)])
    assert "Answer with true or false only." in first_prompts(Experiment.prepare(task, saved()))[0]


def test_a_conversation_a_system_prompt_and_a_reply_prefix(saved):
    chat = [("system", "Be exact."), ("user", "Hi"), ("assistant", "Hello"), ("user", "2 + 2?")]
    rows = [{"prompt": "1 + 1?", "answer": 2}]
    rows += [{"prompt": [{"role": role, "content": text} for role, text in chat], "answer": 4}]
    options = {"prompt": "{input}", "system": "Be brief.", "reply_prefix": "It is "}
    trial = Experiment.prepare(Data(rows, shots=1), saved(), **options)
    direct, reasoning = first_prompts(trial)
    shot = [("user", "1 + 1?"), ("assistant", "It is 2")]
    assert direct == turns(("system", "Be brief.\n\nBe exact."), *shot, *chat[1:]) + "It is"
    assert ("Be brief." in reasoning, "It is" in reasoning) == (True, False)


@pytest.mark.parametrize("on_system", ["{{ raise_exception('No system role') }}", ""])
def test_without_a_system_role_it_opens_the_first_user_turn(folder, on_system):
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'system' %}"
        + on_system
        + "{% else %}[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
    )
    experiment = Experiment.prepare(Data(WORKED), folder, prompt="{input}", system="Be brief.")
    assert first_prompts(experiment)[0] == "[user]Be brief.\n\n1 + 1?"


@pytest.mark.parametrize(("raw", "gap", "end"), [(True, " ", "\n"), (False, "", "<|im_end|>")])
def test_a_choice_that_begins_another_is_scored_with_what_ends_it(saved, raw, gap, end):
    offered = [["Mexico City", "Mexico"], ["Lima", "Peru"]]
    rows = [{"question": "Capital?", "choices": choices, "answer": "A"} for choices in offered]
    trial = Trial.prepare(Data(rows, match="likelihood"), saved(), raw=raw)
    decode = Tokenizer.from_file(f"{saved()}/tokenizer.json").decode
    assert [decode(ids, skip_special_tokens=False) for ids in trial.pairs([0, 1])[1]] == [
        gap + text for text in (f"Mexico City{end}", f"Mexico{end}", "Lima", "Peru")
    ]


def test_a_prompt_is_tokenised_once(model, tmp_path, monkeypatch):
    row = {
        "question": "Which needle is it?",
        "choices": list("abcdefghijklmnopqrst"),
        "answer": "C",
    }
    encoded, encode = [], Chat.encode

    def counting(self, text, **options):
        encoded.append(text)
        return encode(self, text, **options)

    monkeypatch.setattr(Chat, "encode", counting)
    evaluate(model, [row], methods="baseline,loop", out=tmp_path / "run")
    assert sum("needle" in text for text in encoded) == 1


def test_the_default_token_limits(saved, folder):
    def token_limit(task, model):
        return Experiment.prepare(task, model, methods=["baseline"]).settings["max_new_tokens"]

    assert (token_limit(Data(WORKED), saved()), token_limit(Addition([1], 2), saved())) == (512, 16)
    assert token_limit(Data([{"prompt": "?", "answer": "ab" * 300}]), saved()) == 1200
    (folder / "chat_template.jinja").write_text(TEMPLATE + "<think>\n")
    assert token_limit(Addition([1], 2), folder) == 4096
    assert first_prompts(Experiment.prepare(Data(QUIZ), folder))[0].endswith("</think>\n\n")


def test_a_shot_spells_a_whole_number_without_decimals(saved):
    task = Data([{"prompt": f"{n} + 1 =", "answer": n + 1.0} for n in (9, 19)], shots=1)
    assert first_prompts(Experiment.prepare(task, saved(), raw=True))[0] == "9 + 1 = 10\n\n19 + 1 ="
