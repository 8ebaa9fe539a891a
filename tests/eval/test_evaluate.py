"""`jaxloop eval`: the user's file, the other opponents, and a task from Python."""

import pytest
from tokenizers import Tokenizer

from eval.experiment import Experiment
from eval.runner import run
from eval.tasks import Item, Task
from jaxloop import InputError
from tests import reference
from tests.checkpoints import STOP_IDS, contents
from tests.eval.folders import lines, summary, write_rows

SMALL = "--max-new-tokens 4 --cot-tokens 6 --mesh data=1 --out run".split()


@pytest.fixture
def evaluate(cli, saved):
    return lambda *flags: cli("eval", "--model", saved(), *SMALL, *flags)


def replies(folder, prompts, path=None, token_limit=4):
    theirs, tokenizer = (
        reference.load(folder, path),
        Tokenizer.from_file(f"{folder}/tokenizer.json"),
    )
    ids = (
        reference.greedy(theirs, tokenizer.encode(p).ids, token_limit, STOP_IDS) for p in prompts
    )
    return list(map(tokenizer.decode, ids))


def test_a_file_answered_by_a_looped_teacher_and_then_grown_and_edited(evaluate, saved, tmp_path):
    prompts = [f"{n}^{n}" for n in range(100, 124)]
    rows = list(zip(prompts, replies(saved(), prompts, reference.PATHS["model:x2"]), strict=True))
    rows = [row for row in rows if row[1].strip()]
    data, out = write_rows(tmp_path / "data.jsonl", rows[:-1]), tmp_path / "run"
    flags = "--data", data, "--raw", "--methods", "baseline,loop", "--loop", "model:x2"
    flags += "--match", "exact"
    assert "Better: looping beat the baseline and a constant guess." in evaluate(*flags).out
    records = lines(out / "records.jsonl")[len(rows) - 1 :]
    assert [(r["id"], r["length"], r["prompt"], r["input"], r["target"]) for r in records] == [
        (index, None, prompt, prompt, answer) for index, (prompt, answer) in enumerate(rows[:-1])
    ]
    assert "--loop model:x2" in (out / "report.html").read_text()

    write_rows(data, rows)
    assert evaluate(*flags).code == 0
    assert (summary(out)[1]["n"], summary(out)[1]["accuracy"]) == (str(len(rows)), "1.0")
    before = contents(out)
    write_rows(data, [rows[0], (rows[1][0], "edited")])
    assert "whose item 1 is" in evaluate(*flags).err
    assert contents(out) == before


def test_the_other_opponents(evaluate, saved, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", [("same", "1"), ("same", "1"), ("else", "2")])
    flags = ["--data", data, "--methods", "cot,cot-counter,cot-vote,cot-loop", "--votes", 3]
    flags += [
        "--loop",
        "model:x2",
        "--cot-prompt",
        "A {input} {0}",
        "--counter-prompt",
        "B {input} {0}",
    ]
    assert evaluate(*flags).code == 0
    records = lines(tmp_path / "run/records.jsonl")
    cot, counter, vote, looped = (records[at : at + 3] for at in range(0, 12, 3))
    assert [r["method"] for r in records[::3]] == ["cot", "cot-counter", "cot-vote", "cot+model:x2"]
    assert "\nB same {0}<" in counter[0]["prompt"]
    for group, path in ((counter, None), (looped, reference.PATHS["model:x2"])):
        assert [r["reply"] for r in group] == replies(
            saved(), [r["prompt"] for r in group], path, 6
        )

    chains = [chain for record in vote for chain in record["chains"]]
    assert len({chain["reply"] for chain in chains}) == 9
    cut = sum(chain["finish"] == "length" for chain in chains)
    assert [summary(tmp_path / "run")[2][name] for name in ("chains", "cut_off")] == ["9", str(cut)]
    tokens = len(cot[0]["prompt"]) - 31 + 5  # the template has 3 tokens of 34 characters
    matrices, head = 64 * (64 + 32 + 32 + 64 + 3 * 96), 272 * 64
    assert cot[0]["flops"] == 2 * (8 * (tokens * matrices + tokens * (tokens + 1) * 64) + 6 * head)
    assert cot[0]["cache_bytes"] == 2 * 8 * tokens * 32 * 4 == looped[0]["cache_bytes"] / 2
    assert max(r["flops"] for r in vote) == 3 * cot[0]["flops"]

    assert "run with voting" in evaluate(*flags, "--seed", 1).err
    evaluate(*flags[:6], *flags[8:], "--methods", "cot-vote", "--batch-size", 4, "--out", "again")
    assert lines(tmp_path / "again/records.jsonl") == vote


class Echo(Task):
    def __init__(self, *items):
        self._items = items

    def items(self, length):
        return self._items

    def read(self, reply, *, reasoning, cut_off):
        return "yes"


def test_a_task_of_the_users_own(saved, tmp_path):
    task = Echo(Item("a", None, "one", "yes"), Item("b", None, "two", "no"))
    experiment = Experiment.prepare(task, saved(), methods=["baseline"], max_new_tokens=4, raw=True)
    report = run(experiment, tmp_path, mesh="data=1")
    assert [(row.method, row.accuracy) for row in report.rows] == [
        ("baseline", 0.5),
        ("constant", 0),  # each item is given the other's answer
    ]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Echo, "must be an instance"),
        (Echo(), "no items"),
        (Echo(("a", None, "one", "yes")), "not an Item"),
        (Echo(Item("a", None, "one", {"yes"})), "plain values"),
        (Echo(*[Item("a", None, "one", "yes")] * 2), "'a' twice"),
    ],
)
def test_a_faulty_task_is_refused(saved, task, message):
    with pytest.raises(InputError, match=message):
        Experiment.prepare(task, saved())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "either --data"),
        ("--task sorting", "'sorting'"),
        ("--task recall --lengths 3", "--lengths does not apply to recall"),
        ("--task parity --match exact", "--match does not apply to parity"),
        ("--task addition --lengths 15", "limit of 14"),
        ("--task recall --samples 101", "limit of 100"),
        ("--data absent.csv", "Cannot read absent.csv"),
        ("--data data.jsonl --match fuzzy", "'fuzzy'"),
        ("--data data.jsonl", "Item 1, 'xxx"),
    ],
)
def test_bad_input_exits_2_and_leaves_no_run(evaluate, tmp_path, flags, message):
    write_rows(tmp_path / "data.jsonl", [("short", "1"), ("x" * 3000, "2")])
    result = evaluate(*flags.split())
    assert (result.code, result.out, message in result.err) == (2, "", True)
    assert not (tmp_path / "run").exists()


def test_a_token_limit_too_small_for_an_answer_is_pointed_out(cli, saved, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [("Is it?", "no")])
    flags = "--methods baseline --max-new-tokens 1 --mesh data=1 --out run".split()
    result = cli("eval", "--model", saved(), "--data", data, *flags)
    assert (result.code, "2 tokens. Raise --max-new-tokens" in result.err) == (0, True)
