"""Answers that are the numbers of classes, and the names that they stand for."""

import re
from collections.abc import Sequence
from pathlib import Path

from eval.files.answers import MOST_CLASSES, Written
from eval.files.choices import Choices, with_right
from eval.files.columns import Options
from eval.files.refusals import Flags, Unrecognised, listed
from eval.files.rows import FileRow, label_names, plain_name
from eval.grading import BY_PROBABILITY
from jaxloop.errors import quote


def as_choices(
    path: str, first: FileRow, column: str, written: Sequence[Written], options: Options
) -> list[Choices]:
    """The classes as each row's choices, or nothing if the answers are not their numbers."""
    names = options.labels.split(",") if options.labels else []
    values = {row.texts[0].strip() for row in written}
    if not names:
        are_small = all(re.fullmatch(r"-?\d\d?(\.0)?", value) for value in values)
        if not are_small or options.match not in (None, "choice", "text", *BY_PROBABILITY):
            return []
        names = label_names(Path(path), plain_name(column)) if first.form == "parquet" else []
        if not names and (plain_name(column) != "label" or len(values) > 2 * MOST_CLASSES):
            return []
    flags: Flags = {}
    if not options.prompt and not options.template:
        flags["prompt"] = "Which class is this in? {input}"
    if not names:
        numbers = sorted({*values, "0", "1"} if len(values) == 1 else values, key=float)
        flags["labels"] = ",".join(f"class{number}" for number in numbers)
    if flags:
        remedies = {"classify, with your own words in place of these": flags}
        if not options.labels:
            remedies["grade them as numbers"] = {"match": "numeric"}
        raise Unrecognised(
            f"{first.place}: {quote(column)} holds the numbers of classes. --prompt must state the "
            f"task, and ask for {f'one of {listed(names)}' if names else 'one of the --labels'}.",
            remedies,
        )
    # If all the classes occur, their names are in the order of their numbers.
    numbers = sorted((text for text in values if re.fullmatch(r"-?\d+(\.0)?", text)), key=float)
    labels = tuple(numbers) if len(numbers) == len(names) else ()
    classes = [Choices(row.place, row.texts[0], tuple(names), labels) for row in written]
    return with_right(classes, options.first_index if options.labels else 0)[0]
