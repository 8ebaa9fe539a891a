"""The user's file, as people save and type it."""

import csv
import gzip
import io
import json
import tracemalloc

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from eval.files import rows
from eval.tasks.data import Data
from jaxloop import InputError

ROWS = [("Bond; James?", "007"), ('Say "na",\n\nplease', "NA"), (" é 有", " =1+1"), ("x", "1.50")]
OBJECTS = [{"prompt": prompt, "answer": answer} for prompt, answer in ROWS]
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1).filter(
    str.strip
)


def table(content=ROWS, header=("prompt", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *content])
    return text.getvalue()


def jsonl(content=ROWS, header=("prompt", "answer")):
    objects = (dict(zip(header, row, strict=True)) for row in content)
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in objects)


def read(path, content, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(item.input, item.target) for item in Data(path, **options).items(None)]


SAVED = {
    "clean.csv": table(),
    "mark.csv": table().encode("utf-8-sig"),
    "excel.txt": table(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "semicolons.CSV": "sep=;\n" + table(delimiter=";"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "mac.csv": table().replace("\n", "\r"),
    "header.csv": table(header=(" Prompt ", " ANSWER")),
    "gaps.csv": "\n,\n" + table([(), ("", ""), *ROWS, (" ",), ("", "", "")]),
    "title.csv": 'Prompt and answer pairs, "v2\nSaved 1/2/2026,\n\n' + table(),
    "joined.tsv": table(ROWS[:2], delimiter="\t") + table(ROWS[2:], delimiter="\t"),
    "joined.csv": table(ROWS[:2]).encode("utf-8-sig") + table(ROWS[2:]).encode("utf-8-sig"),
    "commas.csv": table(header=("prompt", "answer", "notes, if any"), delimiter=";"),
    "columns.csv": table([(1, a, p, "") for p, a in ROWS], ("", "answer", "prompt", "notes")),
    "packed.jsonl.gz": gzip.compress(jsonl().encode(), mtime=0),
    "packed.TSV.GZ": gzip.compress(table(delimiter="\t").encode("utf-16")),
    "clean.jsonl": jsonl(),
    "list.json": json.dumps(OBJECTS, indent=1),
    "within.json": json.dumps({"canary": "text", "tags": ["a"], "examples": OBJECTS}),
    "typed.JSONL": ("\n" + jsonl(header=("Prompt", "answer ")) + " \n").replace('"1.50"', "1.50"),
    "wide.jsonl": jsonl().replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_files_cells(tmp_path, name):
    assert read(tmp_path / name, SAVED[name]) == ROWS


@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_cells_come_back_as_written(tmp_path_factory, content, separator):
    folder = tmp_path_factory.getbasetemp()
    content = [(f"{prompt}{number}", answer) for number, (prompt, answer) in enumerate(content)]
    # With a tab and a line break in a cell, each line may also be a row that quotes nothing.
    assume(separator != "\t" or not any({*"\t\n"} <= {*cell} for row in content for cell in row))
    assert read(folder / "any.csv", table(content, delimiter=separator), match="exact") == content
    assert read(folder / "any.jsonl", jsonl(content), match="exact") == content


@given(st.text('prompt,answer;"\n\r{}[]:1 \0'), st.sampled_from(["csv", "jsonl"]))
def test_any_file_is_read_or_refused(tmp_path_factory, text, suffix):
    path = tmp_path_factory.getbasetemp() / f"noise.{suffix}"
    try:
        found = read(path, "prompt,answer\n" * (suffix == "csv") + text)
    except InputError:
        return
    assert all(cell.strip() for row in found for cell in row)


@pytest.mark.parametrize("last", ['"Hi" he said', 'and closes"'])
def test_a_tsv_that_quotes_nothing_keeps_its_quotes_and_its_rows(tmp_path, last):
    content = [('"It opens', "1"), ('"whole"', "2"), (last, "3")]
    text = "".join(f"{prompt}\t{answer}\n" for prompt, answer in [("prompt", "answer"), *content])
    assert read(tmp_path / "a.tsv", text) == content


def test_other_columns_and_the_first_rows(tmp_path):
    options = {"prompt_column": "Q", "answer_column": "gold", "samples": 2}
    assert read(tmp_path / "a.csv", table(header=("q", "Gold")), **options) == ROWS[:2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "prompt,answer\n", "no rows"),
        ("a.csv", "q,a\n1,2\n", "--answer-column a --prompt-column q"),
        ("a.csv", "prompt,answer,Answer\n1,2,3\n", "line 2: 'answer' stands more than once"),
        ("a.csv", 'prompt,answer\n"1\n1",2\nHi, you,3\n', "line 4: the row has 3 cells"),
        ("a.csv", "prompt,answer,\nHi, you,3\n", "line 2: the row has 3 cells"),
        ("a.csv", "title\nprompt,answer\n1,2\n3\n", "line 4: 'answer' is empty"),
        ("a.csv", 'prompt,answer\n1,2\n"open,3\n4,5\n', "line 3: .* must close"),
        ("a.csv", 'prompt,answer\n"Hi" he said,3\n', "line 2: .* doubled"),
        ("a.csv.gz", gzip.compress(table().encode(), mtime=0)[:-9], "Cannot read"),
        ("a.csv.gz", table(), "Not a gzipped file"),
        ("a.csv", "prompt,answer\n1,2\ncafé,3\n".encode("cp1252"), "line 3: .* CSV UTF-8"),
        ("a.txt", jsonl(), "must end in .jsonl"),
        ("a.json", '[["1", "2"]]', "row 1: this is no object"),
        ("a.json", '{"dev": [{"q": 1}], "test": [{"q": 1}]}', "lists of rows in .*dev.*test"),
        ("a.csv", "question,input,answer\n1,2,3\n", "could be in 'question' or 'input'"),
        ("a.parquet", "prompt,answer", "not a Parquet file"),
        ("a.jsonl", jsonl() + '{"prompt": "1", "ans', "line 5: Unterminated"),
        ("a.jsonl", '{"prompt": "1"}', "line 1: 'answer' is not among"),
        ("a.jsonl", '{"prompt": "1", "answer": null}', "'answer' is empty"),
        ("a.jsonl", '{"prompt": "1", "answer": [2, 3]}', "could be one answer, or several"),
        ("a.jsonl", '{"prompt": "\\ud800", "answer": "2"}', "surrogate"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_line_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content)


def test_numeric_matching_names_the_row_of_a_decimal_comma(tmp_path):
    with pytest.raises(InputError, match="line 3: The answer '1,5'"):
        read(tmp_path / "a.csv", "prompt;answer\na;007\nb;1,5\n", match="numeric")


@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_BYTES", "MAX_LINES", "MAX_CHARACTERS"])
def test_the_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(rows, limit, 3)
    with pytest.raises(InputError, match="over the limit"):
        read(tmp_path / "a.csv", table())
    with pytest.raises(InputError, match="over the limit"):
        read(tmp_path / "a.json", SAVED["list.json"])


@pytest.mark.parametrize(
    ("name", "start", "row"),
    [
        ("a.csv", "prompt,answer\n", "1+1,2\n"),
        ("a.jsonl", "", '{"prompt": "1+1", "answer": "2"}\n'),
    ],
)
def test_too_many_rows_are_refused_before_they_are_all_held(
    tmp_path, monkeypatch, name, start, row
):
    monkeypatch.setattr(rows, "MAX_ROWS", 100)
    monkeypatch.setattr(rows, "MAX_BYTES", 5_000_000)
    (tmp_path / name).write_text(
        start + row * (4_000_000 // len(row)) + row.replace("2", "😀"), "utf-8"
    )
    tracemalloc.start()
    with pytest.raises(InputError, match="over the limit"):
        Data(tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * 4_000_000
