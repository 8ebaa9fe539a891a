"""`jaxloop lm-eval` through the real harness, against its own `hf` back end on the export."""

import json
import logging

import pytest
import yaml

from convert.to_safetensors import to_safetensors
from eval.search.trial import Trial
from eval.tasks.harness import HarnessTask
from jaxloop import InputError
from jaxloop.engine.requests import Completion
from tests.checkpoints import byte_tokenizer, edit_json, save_random
from tests.eval.folders import lines, scaled_by, summary

LOOP = "block:1:3x2@scale=0.5"
ROWS = [
    {"q": "One", "options": ["a", "bb", "c c"], "gold": 0, "text": "Short."},
    {"q": "", "options": ["x", "yy", "z"], "gold": 1, "text": "Longer than the context. " * 9},
    {"q": "Cut on the left. " * 8, "options": ["1", "22", "3"], "gold": 2, "text": "é有"},
]
ASKED = {"doc_to_text": "{{q}}", "doc_to_target": "gold"}
FIRST = {"function": "take_first"}
TASKS = {
    "choices": ASKED | {"output_type": "multiple_choice", "doc_to_choice": "options"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "replies": {
        "output_type": "generate_until",
        "doc_to_text": "Q: {{q}}",
        "doc_to_target": "text",
        "generation_kwargs": {"until": list("aeiou0123"), "max_gen_toks": 24, "do_sample": False},
        "filter_list": [
            {
                "name": "letter",
                "filter": [{"function": "regex", "regex_pattern": "([A-Za-z])"}, FIRST],
            },
            {"name": "whole", "filter": [FIRST]},
        ],
    },
}


def only_local_tasks():
    """The harness takes longer to list its own thousands than these tests take to run."""
    from lm_eval.tasks import TaskManager

    start = TaskManager.__init__
    return lambda self, **options: start(self, **options | {"include_defaults": False})


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setattr(logging.getLogger("lm_eval"), "handlers", [])  # they keep a test's stderr
    monkeypatch.setattr("lm_eval.tasks.TaskManager.__init__", only_local_tasks())
    (folder := tmp_path / "tasks").mkdir()
    (folder / "rows.json").write_text(json.dumps(ROWS))
    data = {"data_files": {"test": str(folder / "rows.json")}, "cache_dir": str(tmp_path / "cache")}
    for name, task in TASKS.items():
        local = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(local | task))
    (folder / "both.yaml").write_text(
        yaml.safe_dump({"group": "both", "task": ["choices", "replies"]})
    )
    return folder


@pytest.mark.parametrize("chat", [pytest.param(False, marks=pytest.mark.slow), True])
def test_scores_and_replies_equal_the_hf_back_ends(cli, tasks, tmp_path, chat):
    import lm_eval

    model = save_random(
        tmp_path / "model", model_type="llama", num_hidden_layers=4, max_position_embeddings=96
    )
    edit_json(model / "generation_config.json", "repetition_penalty", "temperature", "do_sample")
    flags = ["--tasks", ",".join(TASKS), "--include-path", tasks, "--log_samples", "--out", "out"]
    flags += ["--apply_chat_template", "--trust_remote_code"] * chat
    result = cli("lm-eval", "--model", model, "--loop", LOOP, "--mesh", "data=2,model=2", *flags)
    assert (result.code, "|choices" in result.out) == (0, True)

    to_safetensors(model, tmp_path / "exported", LOOP)
    theirs = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": str(tmp_path / "exported"), "dtype": "float32"},
        list(TASKS),
        device="cpu",
        apply_chat_template=chat,
        task_manager=lm_eval.tasks.TaskManager(include_path=str(tasks), include_defaults=False),
    )
    (saved,) = (tmp_path / "out").rglob("results_*.json")
    ours = json.loads(saved.read_text())
    assert ours["config"]["schedule"] == LOOP
    samples = {name: lines(next(saved.parent.glob(f"samples_{name}_*"))) for name in TASKS}
    for name in TASKS:
        scores = {key: x for key, x in theirs["results"][name].items() if isinstance(x, float)}
        assert scores
        assert {key: ours["results"][name][key] for key in scores} == pytest.approx(scores, 1e-3)
    for our, their in zip(samples["choices"], theirs["samples"]["choices"], strict=True):
        scores, greedy = zip(*our["filtered_resps"], strict=True)
        expected, their_greedy = zip(*their["filtered_resps"], strict=True)
        assert tuple(map(float, scores)) == pytest.approx(expected, rel=1e-4)
        assert greedy == tuple(map(str, their_greedy))
    replies = [sample["filtered_resps"][0] for sample in samples["replies"]]
    assert replies == [sample["filtered_resps"][0] for sample in theirs["samples"]["replies"]]
    assert any(replies)

    flags = ["--task", "lm-eval:both", "--include-path", tasks, "--methods", "loop", "--loop", LOOP]
    flags += ["--max-length", 96, *["--apply-chat-template"] * chat]
    assert (
        cli("eval", "--model", model, *flags, "--mesh", "data=2,model=2", "--out", "run").code == 0
    )
    records = {record["id"]: record for record in lines(tmp_path / "run/records.jsonl")}
    assert len(records) == 6
    for their in theirs["samples"]["choices"]:
        our = records[f"choices/{their['doc_id']}"]
        assert our["scores"] == pytest.approx([s for s, _ in their["filtered_resps"]], rel=1e-4)
        assert (our["correct"], our["correct_norm"]) == (their["acc"], their["acc_norm"])
        assert (our["prompt"], our["target"]) == (their["arguments"][0][0], "ABC"[their["target"]])
    for their in theirs["samples"]["replies"][:3]:  # those of the first filter
        our = records[f"replies/{their['doc_id']}"]
        assert (our["reply"], our["correct"]) == (their["resps"][0][0], their["exact_match"])
        assert (our["prediction"] or "[invalid]") == their["filtered_resps"][0]


def test_several_loops_end_with_the_verdict_that_eval_gives(cli, saved, tasks, tmp_path):
    shared = ["--model", saved(), "--include-path", tasks, "--mesh", "data=1", "--loop", LOOP]
    flags = ["--loop", "none", "--tasks", "choices,rolling", "--num_fewshot", 0, "--out", "theirs"]
    theirs = cli("lm-eval", *shared, *flags)
    assert theirs.out.splitlines()[-5].startswith("No evidence")
    assert "leaves out rolling" in theirs.err
    assert not list((tmp_path / "theirs").rglob("samples_*"))
    assert cli("eval", *shared, "--task", "lm-eval:choices", "--out", "ours").code == 0
    first, second = (
        json.loads((tmp_path / n / "verdict.json").read_text()) for n in ("theirs", "ours")
    )
    for key in ("method", "n", "outcome", "accuracy", "fixed_ids", "broken_ids"):
        assert first[0][key] == second[0][key]


@pytest.mark.parametrize(("plain", "outcome"), [("Hm", "better"), ("Hmmm", "not measured")])
def test_a_loop_does_not_beat_replies_that_were_cut_off(
    cli, saved, tasks, tmp_path, monkeypatch, plain, outcome
):
    def generate_each(_model, prompts, *, schedule, **_):
        ids = byte_tokenizer().encode("7" if str(schedule) == LOOP else plain)
        return [{row: Completion(ids) for row in range(len(prompts))}]

    monkeypatch.setattr("eval.tasks.decoding.generate_each", generate_each)
    rows = [{"q": f"Q{number}", "text": "7"} for number in range(20)]
    (tasks / "rows.json").write_text(json.dumps(rows))
    task = yaml.safe_load((tasks / "replies.yaml").read_text())
    task["generation_kwargs"] = {"until": ["."], "max_gen_toks": 4}
    task["filter_list"][0]["filter"][0]["regex_pattern"] = "([0-9])"
    (tasks / "replies.yaml").write_text(yaml.safe_dump(task))

    flags = ["--tasks=replies", "--include-path", tasks, "--mesh=data=1", "--out=out"]
    result = cli("lm-eval", "--model", saved(), "--loop=none", "--loop", LOOP, *flags)
    (verdict,) = json.loads((tmp_path / "out/verdict.json").read_text())
    assert (verdict["outcome"], len(verdict["fixed_ids"])) == (outcome, 20)
    assert ("max_gen_toks" in result.out.splitlines()[-1]) == (outcome == "not measured")


def test_tasks_with_no_right_answers_give_no_verdict(cli, saved, tasks):
    flags = ["--tasks=roll*", "--include-path", tasks, "--limit=1", "--mesh=data=1"]
    result = cli("lm-eval", "--model", saved(), "--loop=none", "--loop", LOOP, *flags)
    assert (result.code, result.out.splitlines()[-1].startswith("No verdict: no task")) == (0, True)


def test_a_harness_task_gives_its_own_shots_and_a_search_its_choices(saved, tasks):
    trial = Trial.prepare(HarnessTask("choices", include_path=tasks, shots=1, samples=2), saved())
    prompts, answers = trial.pairs([1])
    assert list(map(trial.experiment.chat.decode, answers)) == [
        f"\n\n {c}" for c in ("yy", "x", "z")
    ]
    shots = [f"{row['q']} {row['options'][row['gold']]}" for row in ROWS[::2]]
    assert trial.experiment.chat.decode(prompts[0]) in shots
    assert trial.texts.keys() == {0, 1}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("rolling", "The task rolling has no score of 0 or 1"),
        ("fractions", "its first metric is brier_score"),
        ("choices --methods cot", "no cot method"),
        ("choices --match exact", "--match does not apply"),
    ],
)
def test_a_task_that_cannot_be_judged_is_refused_by_name(cli, saved, tasks, flags, message):
    text = (tasks / "choices.yaml").read_text().replace("task: choices", "task: fractions")
    (tasks / "fractions.yaml").write_text(text + "metric_list: [{metric: brier_score}]")
    result = cli(
        "eval", "--model", saved(), "--include-path", tasks, *f"--task lm-eval:{flags}".split()
    )
    assert (result.code, message in result.err) == (2, True)


@pytest.mark.parametrize("end", ["</think>", 257])
def test_a_reply_is_what_follows_the_end_of_thinking(saved, monkeypatch, end):
    from eval.harness import back_end as harness

    back_end = harness.LoopedLM(saved(), think_end_token=end)
    ids = back_end.tok_encode("3. Or 4</think><|im_start|> 7. And on")
    ended = {0: Completion(ids), 1: Completion(ids[:7])}
    monkeypatch.setattr("eval.tasks.decoding.generate_each", lambda *_, **__: [ended])
    (replies,) = back_end.decoding({"until": ["."]}).replies(None, [])
    assert [reply.text for reply in replies.values()] == ["7", "3"]


def test_a_cache_serves_one_schedule(saved, tmp_path):
    from lm_eval.api.model import CachingLM

    from eval.harness import LoopedLM

    for _ in range(2):
        CachingLM(LoopedLM(saved(), "none", mesh="data=1"), str(tmp_path / "cache"))
    with pytest.raises(InputError, match=r"holds the results of .* as none"):
        CachingLM(LoopedLM(saved(), LOOP, mesh="data=1"), str(tmp_path / "cache"))


def test_thinking_is_the_templates_choice_unless_given(folder):
    from eval.harness import LoopedLM

    (folder / "chat_template.jinja").write_text("{{ enable_thinking }}")
    chat = [{"role": "user", "content": "?"}]
    found = [LoopedLM(folder, enable_thinking=on).apply_chat_template(chat) for on in (None, False)]
    assert found == ["", "False"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Name the harness's tasks"),
        ("--tasks choices --model_args dtype=half", "for PyTorch"),
        ("--tasks choices --loop none --loop model:x2 --use_cache here", "first one's results"),
        ("--tasks choices --loop block:3:3x2", "is empty"),
        ("--tasks choices --samples 2", "use --limit"),
        ("--tasks choices --out tasks/rows.json", "Cannot write to the folder"),
        ("--config absent.yaml", "absent.yaml"),
    ],
)
def test_bad_flags_exit_2(cli, saved, tasks, flags, message):
    result = cli("lm-eval", "--model", saved(), *flags.split())
    assert (result.code, message in result.err) == (2, True)


def test_a_prompt_past_the_context_is_cut_only_on_request(cli, tasks, tmp_path):
    model = save_random(tmp_path / "model", num_hidden_layers=2, max_position_embeddings=96)
    flags = [
        "--task=lm-eval:choices",
        "--include-path",
        tasks,
        "--methods=baseline",
        "--mesh=data=1",
    ]
    refused = cli("eval", "--model", model, *flags)
    assert (refused.code, "Item 2" in refused.err, "--max-length 96" in refused.err) == (
        2,
        True,
        True,
    )
    assert cli("eval", "--model", model, *flags, "--max-length=96").code == 0


def test_a_system_prompt_on_a_template_that_refuses_the_role(cli, folder, tasks, tmp_path):
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No') }}{% endif %}"
        "[{{ m.content }}]{% endfor %}"
    )
    flags = ["--task=lm-eval:choices", "--include-path", tasks, "--methods=baseline", "--samples=1"]
    flags += ["--apply-chat-template", "--system=Be brief.", "--mesh=data=1", "--out=run"]
    assert cli("eval", "--model", folder, *flags).code == 0
    assert lines(tmp_path / "run/records.jsonl")[0]["prompt"] == "[Be brief.\n\nOne]"


@pytest.mark.parametrize("name", ["choices", "replies"])
def test_an_edited_metric_grades_all_stored_records(cli, saved, tasks, tmp_path, name):
    with (tasks / f"{name}.yaml").open("a") as file:
        file.write("metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]\n")
        file.write("process_results: !function scorer.score\n")
    flags = [f"--task=lm-eval:{name}", "--include-path", tasks, "--methods=baseline", "--out=run"]
    for grade, samples in ((1.0, 3), (0, 1)):
        (tasks / "scorer.py").write_text(f"def score(doc, results): return {{'acc': {grade}}}")
        assert (
            cli("eval", "--model", saved(), *flags, "--mesh=data=1", "--samples", samples).code == 0
        )
        assert [float(summary(tmp_path / "run")[0][key]) for key in ("n", "accuracy")] == [3, grade]


def test_an_overflow_is_never_right_in_the_harnesss_own_table(cli, saved, tasks, tmp_path):
    import lm_eval

    from eval.harness import LoopedLM

    scaled_by(1e22).save("huge.json")
    flags = ["--tasks=choices", "--include-path", tasks, "--limit=1", "--mesh=data=1", "--out=out"]
    assert cli("lm-eval", "--model", saved(), "--loop=huge.json", *flags).code == 0
    results = json.loads(next((tmp_path / "out").rglob("results_*.json")).read_text())["results"]
    assert (ROWS[0]["gold"], results["choices"]["acc,none"]) == (0, 0)
    with pytest.raises(InputError, match="would take the first choice"):
        lm_eval.simple_evaluate(
            LoopedLM(saved(), "huge.json", mesh="data=1"),
            tasks=["choices"],
            limit=1,
            task_manager=lm_eval.tasks.TaskManager(include_path=str(tasks)),
        )


def test_no_verdict_file_is_overwritten(cli, saved, tasks, tmp_path):
    command = ["lm-eval", "--model", saved(), "--loop=none", "--loop", LOOP, "--tasks=choices"]
    command += ["--include-path", tasks, "--limit=1", "--mesh=data=1", "--out=out"]
    assert [cli(*command).code for _ in range(2)] == [0, 0]
    assert len(list((tmp_path / "out").glob("verdict*.json"))) == 2
    (tmp_path / "out/verdict.json").write_text('{"mine": 1}')
    assert "is not jaxloop's" in cli(*command).err
    assert (tmp_path / "out/verdict.json").read_text() == '{"mine": 1}'


@pytest.mark.slow
def test_a_verdict_runs_the_plain_model_and_the_controls(cli, saved, tasks, tmp_path):
    loops = [LOOP, "block:1:3x2@contrast=0.4"]
    flags = ["--tasks=choices", "--include-path", tasks, "--limit=1", "--mesh=data=1", "--out=out"]
    assert cli("lm-eval", "--model", saved(), *(f"--loop={x}" for x in loops), *flags).code == 0
    verdicts = json.loads((tmp_path / "out/verdict.json").read_text())
    controls = [f"block:1:3x1@contrast={weight}" for weight in (0.1, 0.2, 0.4)]
    assert {verdict["method"] for verdict in verdicts} == {*loops, *controls}
