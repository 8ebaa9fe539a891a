"""What a file's rows become: the whole question, the choices, the targets and the rule."""

import json
from collections import Counter

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from eval.tasks.data import Data
from jaxloop import InputError

SUMS = "".join(f"{n} + 1,{n + 1}\n" for n in range(12))
STORY = "Tom has five red apples."


@pytest.fixture
def table(tmp_path):
    def table(text, name="rows.csv", **options):
        (tmp_path / name).write_text(text)
        return Data(tmp_path / name, **options)

    return table


def items(task):
    return [(item.input, item.target, *task.choices_of(item)) for item in task.items(None)]


@pytest.mark.parametrize(
    ("row", "options", "asked"),
    [
        (
            {"Body": STORY, "Question": "How many?", "Type": "Addition"},
            {},
            f"{STORY}\nHow many?",
        ),
        (
            {"question": "How many?", "passage": STORY},
            {"prompt_column": "question"},
            f"{STORY}\nHow many?",
        ),
        ({"prompt": f"{STORY} How many?", "context": STORY}, {}, f"{STORY} How many?"),
        ({"instruction": "Count.", "input": "a b"}, {}, "Count.\na b"),
        ({"instruction": "Count.", "input": ""}, {}, "Count."),
        ({"question": "How many?", "context": ["One.", "Two."]}, {}, "One.\nTwo.\nHow many?"),
        ({"story": STORY, "q": "How many?"}, {"prompt_column": "story,q"}, f"{STORY}\nHow many?"),
        ({"story": STORY, "question": "How many?"}, {"prompt_column": "question"}, "How many?"),
        ({"question": "How many?", "worked_solution": STORY, "Notes": STORY}, {}, "How many?"),
        ({"context": "0", "question": "Plus 10?"}, {}, "0\nPlus 10?"),
        ({"question": "2 + 3?", "a": 2, "b": 3, "idx": 7}, {}, "2 + 3?"),
    ],
)
def test_the_whole_question_is_asked(row, options, asked):
    assert items(Data([row | {"answer": 5}], **options)) == [(asked, "5")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("prompt,A,B,C,answer\nq,x,y,z,B\nr,x,y,z,c\n", "BC"),
        ("question,option1,option2,answer\nq,x,y,2\nr,x,y,1\n", "BA"),
        ("goal,sol1,sol2,label\nq,x,y,1\nr,x,y,0\n", "BA"),
        ("sentence,Option A,Option B,answer\nq,x,y,y\nr,x,y,x\n", "BA"),
        ("question,ending0,ending1,label\nq,x,y,1.0\nr,x,y,0.0\n", "BA"),
        ("question,choice_1,choice_2,answer\nq,x,y,choice_2\nr,x,y,choice_1\n", "BA"),
        ("question,A,B,answer\nq,x,y,B. y\nr,x,y,A) x\n", "BA"),
        ("question,choices,answer\nq,['A)x' 'B)y'],B\nr,['A)x' 'B)y'],A\n", "BA"),
        ("question,choices,answer\nq,['x' 'y'],B\nr,['x' 'y'],A\n", "BA"),
    ],
)
def test_choices_are_found(table, text, expected):
    task = table(text)
    assert (task.match, "".join(row[1] for row in items(task))) == ("letter", expected)
    assert {row[2:4] for row in items(task)} == {("x", "y")}
    assert not table(text, choices_column="none", match="exact").has_choices


def test_indices_that_could_count_from_either_end_need_a_flag():
    rows = [{"question": f"{n}?", "choices": list("wxyz"), "answer": n} for n in (1, 2, 3)]
    with pytest.raises(InputError, match=r"--first-index 0\n.*--first-index 1"):
        Data(rows, samples=1)
    assert [row[1] for row in items(Data(rows, first_index=1))] == list("ABC")
    assert items(Data([*rows, rows[0] | {"question": "?", "answer": 4}], samples=1))[0][1] == "A"
    assert items(Data([*rows, rows[0] | {"question": "?", "answer": 0}], samples=1))[0][1] == "B"


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"choices": ["right", "x", "y", "z"], "answer": "A"}, {}),
        ({"choices": ["x", "y", "z", "right"], "answer": "D"}, {}),
        ({"answer": "right", "p": "x", "q": "y", "r": "z"}, {"distractors": "p,q,r"}),
        ({"answer": "right", "wrong": ["x", "y", "z"]}, {"distractors": "wrong"}),
    ],
)
def test_a_right_choice_that_is_always_in_one_place_is_shuffled_by_the_seed(row, options):
    rows = [row | {"question": f"{n}?"} for n in range(200)]
    found = items(Data(rows, **options))
    assert all(choices["ABCD".index(target)] == "right" for _, target, *choices in found)
    assert min(Counter(target for _, target, *_ in found)[letter] for letter in "ABCD") > 30
    assert found[:5] == items(Data(rows, samples=5, **options))
    assert found != items(Data(rows, seed=1, **options))


def test_choices_that_the_prompt_lists_are_not_listed_again_or_shuffled():
    rows = [{"question": f"{n}? (A) x (B) y", "A": "x", "B": "y", "answer": "A"} for n in range(12)]
    task = Data(rows)
    assert {row[1:] for row in items(task)} == {("A", "x", "y")}
    assert task.message("{input}", next(task.items(None)), {"A": "x", "B": "y"}) == "0? (A) x (B) y"


@pytest.mark.parametrize("header", ["prompt,answer", "question,answer"])
@pytest.mark.parametrize(
    ("answer", "match", "target"),
    [
        ("025", "numeric", "025"),
        ("1e-05", "numeric", "0.00001"),
        ("1.2E+03", "numeric", "1200"),
        ("\N{MINUS SIGN}5", "numeric", "-5"),
        ('"$1,200.50"', "numeric", "1200.50"),
        ("1/2", "math", "1/2"),
        (r"\dfrac12", "math", r"\dfrac12"),
        ("1" * 20, "math", "1" * 20),
    ],
)
def test_one_other_spelling_among_numbers_is_graded_by_value(table, header, answer, match, target):
    task = table(f"{header}\n{SUMS}odd,{answer}\n")
    assert (task.match, items(task)[-1][1]) == (match, target)


@pytest.mark.parametrize(
    ("answers", "match", "targets"),
    [
        ([True, False, "yes"], "choice", ["true", "false", "yes"]),
        (["The answer is blowing", "Rome"], "text", None),
        (["Think. So the answer is Rome.", "No. The answer is Oslo"], "text", ["Rome", "Oslo"]),
        (["The answer is 4.", "The answer is 5."], "numeric", ["4", "5"]),
        ([["Bob", "Bobby"], ["2017"]], "text", [["Bob", "Bobby"], "2017"]),
        (["T", "F", "t"], "choice", ["true", "false", "true"]),
        (["1/2/2020", "3/4/2021"], "text", None),
        (["] )", "] )", "}", "}"], "text", None),
        ([np.float32(0.1)], "numeric", ["0.1"]),
    ],
)
def test_the_rule_suits_the_answers(answers, match, targets):
    task = Data([{"prompt": f"{n}?", "answer": answer} for n, answer in enumerate(answers)])
    assert (task.match, [row[1] for row in items(task)]) == (match, targets or answers)


def test_a_float32_in_parquet_is_the_number_that_was_saved(tmp_path):
    answers = pyarrow.array([0.1, 51], pyarrow.float32())
    parquet.write_table(
        pyarrow.table({"prompt": ["a", "b"], "answer": answers}), tmp_path / "a.parquet"
    )
    assert items(Data(tmp_path / "a.parquet")) == [("a", "0.1"), ("b", "51")]


@pytest.mark.parametrize("cell", ["\"['Bob', 'Bobby']\"", "['Bob' 'Bobby']"])
def test_a_list_of_answers_that_was_saved_to_a_table(table, cell):
    assert items(table(f"question,answer\nWho?,{cell}\n")) == [("Who?", ["Bob", "Bobby"])]


def test_rows_keyed_by_id(table):
    rows = {"q7": {"question": "a", "answer": 1}, "q3": {"question": "b", "answer": 2}}
    assert items(table(json.dumps(rows), "rows.json")) == [("a", "1"), ("b", "2")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"question,answer,notes\n{SUMS}big,1,200\n", "line 14: a comma may have split"),
        (f"question,answer,notes\n{SUMS}half,1,5,\n", "line 14: a comma may have split"),
        ("question,answer,notes\nq,Rome,\nWhere, then?,Paris\n", "line 3: a comma may have split"),
        (f"question,answer\n{SUMS}Total,78\n", "line 14: the last row, 'Total'"),
        (f"question,answer\nfirst,n/a\n{SUMS}", "line 2: the answer 'n/a' is not like"),
        (f"question,answer\n{SUMS}half,1/2\nlast,NA\n", "line 15: the answer 'NA' is not like"),
        (f"question,answer\n{SUMS}last,5 or 6\n", "(?s)line 14: .* --match text"),
        ("question,answer\na,yes\nb,no\nc,#N/A\n", "line 4: the answer '#N/A'"),
        ('prompt, answer,note\nq, "Oslo, Europe"\n', "line 2: remove the space before the quote"),
        ('prompt, answer\nq,a\nr,b\ns, "c"\n', "line 4: remove the space before the quote"),
        ("question;answer\na;1,5\nb;2,25\n", "line 2: .* Write a decimal point"),
        (
            f"hint,question,answer\n{STORY},q,5\n",
            r"column hint,question\n.* --prompt-column question",
        ),
        ("question,answer,wrong 1,wrong 2\nq,x,y,z\n", "--distractors 'wrong 1,wrong 2'"),
        ("country,question,answer\nPeru,Capital?,Lima\nItaly,Capital?,Rome\n", "country,question"),
        ("question,A,B,C,answer\nq,x,y,z,AB\nr,x,y,z,BC\n", "line 2: .* names none"),
        ("question,opa,opb,exp,answer\nq,x,y,z,0\nr,x,y,z,1\n", "--choices-column opa,opb"),
        ("id,question,answer\n1,q,2\nTotal,1,2\n", "the last row, 'Total'"),
        ("question,opa,opb,answer\nq,x,y,0\nr,x,y,1\n", "--choices-column opa,opb"),
        ("question,A,B,answer\nq,x,y,A\nr,x,y,B\ns,x,y,C\n", "line 4: .* names none"),
    ],
)
def test_a_guess_that_could_change_the_score_is_never_made(table, text, message):
    with pytest.raises(InputError, match=message):
        table(text, samples=1)


def test_a_column_of_numbers_after_the_answers_is_no_split_cell(table):
    assert items(table("question,answer,id\na,1,200\nb,2,310\n")) == [("a", "1"), ("b", "2")]


def test_an_item_that_is_also_a_shot_leaves_the_items():
    rows = [{"prompt": prompt, "answer": 1} for prompt in ("a", "b", "a ", "c")]
    assert [item.id for item in Data(rows, shots=1, samples=2).items(None)] == [1, 3]


def test_a_space_after_every_separator_is_in_no_cell(table):
    assert items(table('id, question, answer, notes\n1,"a, c", x,\n2, b, y, ok\n')) == [
        ("a, c", "x"),
        ("b", "y"),
    ]
    assert items(table('"prompt", "answer"\n"q, r", "a, b"\n')) == [("q, r", "a, b")]
    assert items(table('answer, prompt,\nx, "q, r",\n')) == [("q, r", "x")]


def test_operands_are_no_choices():
    rows = [{"question": f"{a} mod 2?", "a": a, "b": 2, "answer": a % 2} for a in (10, 11)]
    assert items(Data(rows)) == [("10 mod 2?", "0"), ("11 mod 2?", "1")]


def test_a_column_in_a_template_changes_no_items_hash_and_no_other_methods_prompt():
    rows = [{"subject": "sums", "question": "1 + 1?", "solution": "Add.", "answer": 2}]
    tasks = [Data(rows, templates=t) for t in ([], ["{subject}: {input}"], [None, "{solution}"])]
    assert len({task.hash_of(next(task.items(None))) for task in tasks}) == 1
    assert items(tasks[2]) == [("1 + 1?", "2")]
    with pytest.raises(InputError, match="the column is 'question'"):
        Data(rows, templates=["{subject} {questin}"])
