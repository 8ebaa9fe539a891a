"""The folder that `convert`, `export` or `save` fills. Only unfinished work is overwritten."""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxloop.checkpoint import manifest
from jaxloop.checkpoint.safetensors_store import SHARDS
from jaxloop.checkpoint.source import (
    DESCRIPTION,
    INDEX,
    OTHER_TOKENIZER_FILES,
    TOKENIZER,
    Source,
)
from jaxloop.checkpoint.tokenizer import Chat, load_tokenizer
from jaxloop.errors import InputError
from jaxloop.utils.files import LOCK, claimed, require_room, write_through

logger = logging.getLogger(__name__)

RECIPE = "mergekit_config.yml"
_SCRATCH = (".tmp??????", "*.json.tmp", f"{RECIPE}.tmp")  # safetensors' temporary files, and ours


def refuse_used(folder: Path) -> None:
    if manifest.is_converted(folder):
        raise InputError(f"{folder} already holds a converted model. Choose another folder.")
    others = [path.name for path in folder.glob("*") if path.name != LOCK]
    if others and manifest.UNFINISHED not in others:
        raise InputError(f"{folder} is not empty (it holds {others[0]}). Choose another folder.")


def require_room_in(folder: Path, size: int) -> None:
    """What an interrupted conversion left is kept or cleared, so it counts as room."""
    left = sum(manifest.weight_sizes(folder).values())
    left += sum(path.stat().st_size for each in (SHARDS, *_SCRATCH) for path in folder.glob(each))
    require_room(folder, size - left, "Free some, or choose a folder on another disk.")


def check_tokenizer(source: Source) -> None:
    """Try the tokenizer now, so that a fault shows before the user deletes the source."""
    if (source.of_tokenizer.folder / TOKENIZER).exists():
        Chat(load_tokenizer(source)).prompt("")
    else:
        logger.warning("%s has no %s, so the result has no tokenizer.", source.name, TOKENIZER)


class Progress:
    """The parts that are whole. The mark of an unfinished folder lists them, under their job."""

    def __init__(self, folder: Path, job: object) -> None:
        self._folder, self._mark = folder, folder / manifest.UNFINISHED
        first, lines = json.dumps(job), []
        if job is not None and self._mark.exists():
            lines = self._mark.read_text(errors="replace").splitlines()
        parts = (line.rpartition(" ")[0] for line in lines[1:] if lines[0] == first)
        self.done = [part for part in parts if part and self._line(part) in lines]
        text = "".join(f"{line}\n" for line in (first, *map(self._line, self.done)))
        write_through(self._mark, text.encode(), "wb")

    def add(self, part: str) -> None:
        """`part` is a file or a folder, by its path within the destination."""
        write_through(self._mark, f"{self._line(part)}\n".encode(), "ab")

    def _line(self, part: str) -> str:
        paths = (self._folder / part, *(self._folder / part).rglob("*"))
        return f"{part} {sum(path.stat().st_size for path in paths if path.is_file())}"


@contextmanager
def filling(folder: Path, job: object = None) -> Iterator[Progress]:
    """Be the only writer of a folder, which is marked as unfinished until the end.

    `job` is a JSON value with all that decides the parts. Those that an interrupted run of the
    same job finished are kept, and whatever else it left is removed.
    """
    with claimed(folder):
        refuse_used(folder)  # now that no other process can be writing
        progress = Progress(folder, job)
        if progress.done:
            logger.info("%s already holds %d of its parts.", folder, len(progress.done))
        for pattern in (*DESCRIPTION, INDEX, SHARDS, RECIPE, f"{manifest.WEIGHTS}/*", *_SCRATCH):
            for path in list(folder.glob(pattern)):
                if path.relative_to(folder).as_posix() not in progress.done:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
        with suppress(OSError):  # it goes only if it is empty, as an export has no use for it
            (folder / manifest.WEIGHTS).rmdir()
        yield progress
        (folder / manifest.UNFINISHED).unlink()


def copy_files(source: Source, folder: Path, names: Iterable[str]) -> list[str]:
    """Copy those of these files that the source has, and return their names."""
    names, own = list(names), source.of_tokenizer
    try:
        for each in {source, own}:
            each.fetch(set(names).intersection(OTHER_TOKENIZER_FILES, each.files()))
    except InputError as problem:
        logger.warning("Any tokenizer.model or vocab.json is left out. %s", problem)

    paths = {name: source.holding(name).folder / name for name in names}
    present = [name for name in names if paths[name].exists()]
    for name in present:
        write_through(folder / name, paths[name].read_bytes(), "wb")
    return present
