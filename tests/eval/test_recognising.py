"""A file runs with no flags only if all of it is recognised. Otherwise its remedies work."""

import json
import random
import re
import shlex

import pyarrow
import pytest
from pyarrow import parquet

from eval.files.columns import layout_of, layouts
from eval.methods import Style
from eval.tasks import by_letter
from eval.tasks.data import Data
from jaxloop import InputError

PAIRS = [("Sky?", "blue", "red"), ("Grass?", "green", "pink"), ("Coal?", "black", "white")]


def asked(task):
    """Each item's question, its right answer's text, and its choices in any order."""
    found = []
    for item in task.items(None):
        offered = by_letter(task.choices_of(item))
        right = offered[item.target] if offered else item.target
        found.append((item.input, right, *sorted(offered.values())))
    return found


def remedies(data, **options):
    """The keywords of each remedy that the refusal of a file prints."""
    with pytest.raises(InputError, match=r"The first row is|it begins") as refusal:
        Data(data, **options)
    found = []
    for line in str(refusal.value).splitlines():
        if line.startswith("To "):
            words = shlex.split(line.partition("add: ")[2])
            flags = dict.fromkeys(re.findall(r"drop (--\S+)", line))
            flags |= dict(zip(words[::2], words[1::2], strict=True))
            keywords = {name[2:].replace("-", "_"): value for name, value in flags.items()}
            if "prompt" in keywords:
                keywords["templates"] = [keywords.pop("prompt")]
            if "first_index" in keywords:
                keywords["first_index"] = int(keywords["first_index"])
            found.append(options | keywords)
    return found


def with_answers(*answers):
    return [{"question": f"{n}?", "answer": answer} for n, answer in enumerate(answers)]


def filled(names, **cells):
    """Rows with these columns. Any that `cells` leaves out gives the answer away."""
    return [
        dict.fromkeys(names.split(","), f"It is {right}")
        | {name: cell(question, right, wrong) for name, cell in cells.items()}
        for question, right, wrong in PAIRS
    ]


@pytest.mark.parametrize("layout", layouts(), ids=lambda layout: layout.options.layout)
def test_a_layout_is_found_and_names_only_its_own_columns(layout):
    assert layout_of(layout.columns) == layout_of(layout.columns | layout.optional) == layout
    assert not any("," in name for name in layout.columns)
    options = layout.options
    roles = (
        options.prompt_column,
        options.answer_column,
        options.choices_column,
        options.distractors,
    )
    named = [name for role in roles if role for name in role.split(",")]
    named += re.findall(r"\{([\w. ]+)\}", options.template or "")
    assert {name.partition(".")[0].lower() for name in named} <= layout.columns
    if layout.programs:
        with pytest.raises(InputError, match="jaxloop lm-eval"):
            Data([dict.fromkeys(layout.columns, "x")], match="exact")
    else:
        assert options.answer_column
        assert bool(options.prompt_column) != bool(options.template)


def test_trivia_is_asked_without_its_evidence():
    names = "question_id,question_source,entity_pages,search_results"
    rows = filled(names, question=lambda q, *_: q, answer=lambda _, a, __: {"aliases": [a, "hue"]})
    assert asked(Data(rows)) == [(question, [right, "hue"]) for question, right, _ in PAIRS]


def test_truthful_wrong_answers_are_split_by_the_layout_and_never_made_one_choice():
    rows = [
        dict.fromkeys(["Type", "Category", "Correct Answers", "Source"], a)
        | {"Question": q, "Best Answer": a, "Incorrect Answers": f"{b}; tan;"}
        for q, a, b in PAIRS
    ]
    expected = [(q, a, *sorted([a, b, "tan"])) for q, a, b in PAIRS]
    assert asked(Data(rows)) == expected
    (remedy,) = remedies(rows, distractors="Incorrect Answers")
    assert asked(Data(rows, **remedy)) == expected


def test_a_layouts_one_wrong_answer_may_hold_commas():
    unused = ["Type", "Category", "Correct Answers", "Incorrect Answers", "Source"]
    rows = [
        dict.fromkeys(unused, a)
        | {"Question": q, "Best Answer": a, "Best Incorrect Answer": f"No, {b}"}
        for q, a, b in PAIRS
    ]
    assert asked(Data(rows)) == [(q, a, *sorted([a, f"No, {b}"])) for q, a, b in PAIRS]


@pytest.mark.parametrize("extra", ["", ",year"])
def test_a_medical_exams_explanation_is_never_shown(extra):
    names = f"id,choice_type,exp,subject_name,topic_name{extra}"
    rows = filled(names, question=lambda q, *_: q, opc=lambda *_: "tan", opd=lambda *_: "grey")
    for index, (row, (_, *texts)) in enumerate(zip(rows, PAIRS, strict=True)):
        ordered = texts[::-1] if index % 2 else texts
        rows[index] = dict(zip(("opa", "opb"), ordered, strict=True)) | row | {"cop": index % 2}
    task = Data(rows, **(remedies(rows)[0] if extra else {}))
    assert asked(task) == [(q, a, *sorted([a, b, "tan", "grey"])) for q, a, b in PAIRS]


def test_choices_in_one_text_are_split_by_a_layout_or_else_shown():
    rows = [
        {"Problem": q, "options": f"a ) {b}, or so , b ) {a}", "correct": "b"} for q, a, b in PAIRS
    ]
    rest = dict.fromkeys(["Rationale", "annotated_formula", "linear_formula", "category"], "")
    expected = [(q, a, a, f"{b}, or so") for q, a, b in PAIRS]
    assert asked(Data([row | rest for row in rows])) == expected
    assert asked(Data(rows, **remedies(rows)[0]))[0] == (f"Sky?\n{rows[0]['options']}", "b")


def test_a_layouts_template_yields_to_the_users():
    rows = [{"code": "def f(): return 'A'", "input": "", "output": "'A'", "id": "s0"}]
    task = Data(rows)
    question = "def f(): return 'A'\n\nWhat does f() return, as a Python literal?"
    assert (task.match, asked(task)) == ("literal", [(question, "'A'")])
    assert asked(Data(rows, templates=["{code}"])) == [(rows[0]["code"], "'A'")]


@pytest.mark.parametrize("name", ["equation", "formula", "comment", "remark", "x"])
def test_a_column_that_may_be_the_question_stops_the_run(name):
    rows = [{"question": "Solve for x.", name: f"2x = {2 * n}", "answer": n} for n in (5, 7, 9)]
    (remedy,) = remedies(rows)  # leaving it out would show all the items alike
    assert asked(Data(rows, **remedy))[0] == ("Solve for x.\n2x = 10", "5")
    assert len(remedies(rows[:1])) == 2


def test_a_constant_column_is_passed_over():
    rows = [row | {"language": "en"} for row in with_answers(1, 2)]
    assert asked(Data(rows)) == [("0?", "1"), ("1?", "2")]


def test_items_that_are_shown_alike_stop_the_run_beyond_a_tenth():
    twins = [{"question": "Capital?", "topic": t, "answer": len(t)} for t in ("Peru", "Italy")]
    others = [row | {"topic": "sums"} for row in with_answers(*range(18))]
    assert len(asked(Data(twins + others))) == 20
    assert remedies(twins + others[:17]) == [{"prompt_column": "question,topic"}]
    assert remedies(twins, prompt_column="question") == [{"prompt_column": "question,topic"}]


@pytest.mark.parametrize(
    ("answers", "match", "targets"),
    [
        (["9 (apples)", "2.5 (km per hour)", "4"], "numeric", ["9", "2.5", "4"]),
        (["1984 (film)", "Rome", "Oslo"], "text", None),
        (["ant bee cat dog eel fox gnu hen", "no, yes, no", "] ) }", "[ ]"], "text", None),
        (["The Lord of the Rings", "Martin Luther King Jr."], "text", None),
        (["(1, 2)", r"\frac12", r"\sqrt{2}"], "math", None),
    ],
)
def test_answers_that_choose_their_rule(answers, match, targets):
    task = Data(with_answers(*answers))
    assert (task.match, [row[1] for row in asked(task)]) == (match, targets or answers)


@pytest.mark.parametrize(
    ("answer", "match"),
    [
        ("Yes. It freezes in May.", "text"),
        ("The seeds pass through your gut", "text"),
        ("She has 4 left.", "numeric"),
        ("'ABC'", "literal"),
        ("{1: [2]}", "literal"),
        ("def f(x):\n    return x", "exact"),
        ("SELECT name FROM towns", "exact"),
    ],
)
def test_answers_that_need_a_rule_named(answer, match):
    assert remedies(with_answers(answer, answer))[0] == {"match": match}
    assert Data(with_answers(answer, *(f"town {n}" for n in range(9)))).match == "text"


REVIEWS = [{"sentence": text, "label": n % 2, "idx": n} for n, text in enumerate(["dull", "fun"])]
MOOD = "Is it negative or positive? {input}"


def test_classes_need_a_task_and_names():
    named, as_numbers = remedies(REVIEWS)
    assert named.keys() == {"templates", "labels"}
    assert asked(Data(REVIEWS, **as_numbers)) == [("dull", "0"), ("fun", "1")]
    assert remedies(REVIEWS, labels="negative,positive")[0].keys() == named.keys()
    assert remedies(REVIEWS, templates=[MOOD])[0].keys() == named.keys()
    task = Data(REVIEWS, labels=["negative", "positive"], templates=[MOOD])
    assert (task.match, asked(task)) == ("choice", [("dull", "negative"), ("fun", "positive")])
    assert task.template(Style.REASON).startswith(MOOD)
    signed = [row | {"label": 2 * row["label"] - 1} for row in REVIEWS]
    assert asked(Data(signed, labels="negative,positive", templates=[MOOD])) == asked(task)


def test_parquet_names_its_classes_even_those_that_no_row_has(tmp_path):
    features = {"label": {"names": ["awful", "negative", "positive"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    rows = [row | {"label": row["label"] + 1} for row in REVIEWS]
    parquet.write_table(pyarrow.Table.from_pylist(rows, metadata=metadata), tmp_path / "a.parquet")
    assert remedies(tmp_path / "a.parquet")[0].keys() == {"templates"}
    task = Data(tmp_path / "a.parquet", templates=[MOOD])
    assert asked(task) == [("dull", "negative"), ("fun", "positive")]
    assert task.read("Awful.", reasoning=False, cut_off=False) == "awful"


def test_scores_are_choices_and_come_before_a_target():
    rows = [
        {"input": f"{n}?", "target": "Yes. It is so.", "target_scores": {"Yes": 1, "No": 0}}
        for n in range(9)
    ]
    task = Data(rows)
    assert asked(task) == [(f"{n}?", "Yes", "No", "Yes") for n in range(9)]
    assert {item.target for item in task.items(None)} == {"A", "B"}
    digits = [{"input": "?", "target_scores": {"1": 0, "0": 0.5, "A": 0.25}}]
    assert asked(Data(digits)) == [("?", "0", "0", "1", "A")]
    with pytest.raises(InputError, match=r"Row 9: .* top score"):
        Data([*rows, {"input": "?", "target_scores": {"Yes": 1, "No": 1}}])


@pytest.mark.parametrize(("other", "target"), [("y", "A"), ("B", "B")])
def test_an_answer_that_is_a_label_and_a_text_is_read_as_the_others_are(other, target):
    rows = [
        {"question": "Grade?", "options": {"A": "B", "B": "C"}, "answer": "B"},
        {"question": "Axis?", "options": {"A": "x", "B": "y"}, "answer": other},
    ]
    assert [item.target for item in Data(rows).items(None)] == [target, "B"]


def test_one_bad_answer_is_no_reason_to_hide_the_choices():
    assert remedies([row | {"choices": ["x", "y"]} for row in with_answers(0, 1, "NaN")]) == []


def test_questions_nested_in_paragraphs(tmp_path):
    qas = [
        {"id": q, "question": q, "answers": [{"text": a, "answer_start": 0}]} for q, a, _ in PAIRS
    ]
    paragraphs = [{"context": "One.", "qas": qas[:2]}, {"context": "Two.", "qas": qas[2:]}]
    document = {"version": "1.1", "data": [{"title": "Hues", "paragraphs": paragraphs}]}
    (tmp_path / "a.json").write_text(json.dumps(document))
    expected = [("One.\nSky?", "blue"), ("One.\nGrass?", "green"), ("Two.\nCoal?", "black")]
    assert asked(Data(tmp_path / "a.json")) == expected


def test_a_table_with_no_header_is_given_one(tmp_path):
    (tmp_path / "a.csv").write_text("Sky?,blue,red,A\nGrass?,pink,green,B\n")
    assert remedies(tmp_path / "a.csv") == [{"columns": "prompt,A,B,answer"}]


def unfamiliar_rows(dice):
    """Rows with a random mix of known and unknown columns. Only a leak has the word `secret`."""
    prompt = dice.choice(["question", "text", "q"])
    answer = dice.choice(["answer", "label", "right_answer"])
    kind = dice.choice(["word", "number", "sentence", "index", "distractors"])
    extras = dice.sample(
        ["leak", "evidence", "hint", "source", "notes", "input"], dice.randint(1, 3)
    )
    rows = []
    for n in range(12):
        right = {"number": str(100 + n), "sentence": f"It is a w{n} now."}.get(kind, f"w{n}")
        row = {prompt: f"Item number {n}?", answer: right}
        if kind == "index":
            at = dice.randrange(3) if n > 2 else n
            row |= {f"op{x}": right if at == i else f"{x}{n}" for i, x in enumerate("abc")}
            row[answer] = at
        if kind == "distractors":
            row |= {"wrong1": f"x{n}", "wrong2": f"y{n}"}
        cells = {
            "leak": f"The secret is {right}" if n % 2 else "",
            "evidence": {"pages": [f"A secret page on {right}"]},
            "notes": f"secret {right}",
        }
        rows.append(row | {name: cells.get(name, f"{name} {dice.random()}") for name in extras})
    return rows


@pytest.mark.parametrize("seed", range(8))
def test_every_remedy_works_and_none_shows_the_answer(seed):
    dice = random.Random(seed)
    followed = 0
    for _ in range(30):
        rows = unfamiliar_rows(dice)
        try:
            tasks = [Data(rows)]
        except InputError:
            tasks = [Data(rows, **keywords) for keywords in remedies(rows)]
            assert tasks, rows[1]
            followed += len(tasks)
        for task in tasks:
            assert not any("secret" in item.input for item in task.items(None)), rows[1]
    assert followed > 30
