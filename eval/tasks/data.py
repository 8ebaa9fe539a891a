"""The user's own prompts and answers, as a task."""

import hashlib
import json
import os
from collections.abc import Iterator
from typing import Any

from eval.tasks import Item, Task
from eval.tasks.matching import matcher
from eval.tasks.rows import read_rows
from jaxloop.errors import InputError, require_integer
from jaxloop.files import local_path


class Data(Task):
    """The rows of a JSONL, CSV or TSV file, or the first `samples`. Their ids count from 0."""

    def __init__(
        self,
        data: str | os.PathLike[str],
        *,
        prompt_column: str = "prompt",
        answer_column: str = "answer",
        match: str = "exact",
        samples: int | None = None,
    ) -> None:
        self._path, self.match, key = local_path(data), match, matcher(match).key
        self._samples = None if samples is None else require_integer("samples", samples)
        self._rows = []
        for place, prompt, answer in read_rows(self._path, (prompt_column, answer_column)):
            try:
                key(answer)
            except InputError as problem:
                raise InputError(f"{place}: {problem}") from None
            self._rows.append((prompt, answer))

    @property
    def settings(self) -> dict[str, Any]:
        digest = hashlib.sha256(json.dumps(self._rows[: self._samples]).encode()).hexdigest()
        reading = "choices" if self.match == "choice" else "answer_lines"  # new rows may change it
        return {"data": str(self._path), "data_digest": digest[:16], reading: self._matcher.basis}

    @property
    def choices(self) -> Iterator[str]:
        return (answer for _, answer in self._rows)

    def items(self, length: None) -> Iterator[Item]:
        return (Item(index, None, *row) for index, row in enumerate(self._rows[: self._samples]))
