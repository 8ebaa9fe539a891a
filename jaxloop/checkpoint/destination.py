"""The folder that `convert`, `export` or `save` fills. Only unfinished work is overwritten."""

import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxloop.checkpoint import manifest
from jaxloop.checkpoint.safetensors_store import SHARDS
from jaxloop.checkpoint.source import (
    CONFIG,
    DESCRIPTION,
    GENERATION_CONFIG,
    INDEX,
    OTHER_TOKENIZER_FILES,
    TOKENIZER,
    Source,
)
from jaxloop.checkpoint.tokenizer import Chat, load_tokenizer
from jaxloop.errors import InputError
from jaxloop.utils.files import LOCK, claimed, require_room

logger = logging.getLogger(__name__)

RECIPE = "mergekit_config.yml"


def refuse_used(folder: Path) -> None:
    if manifest.is_converted(folder):
        raise InputError(f"{folder} already holds a converted model. Choose another folder.")
    others = [path.name for path in folder.glob("*") if path.name != LOCK]
    if others and manifest.UNFINISHED not in others:
        raise InputError(f"{folder} is not empty (it holds {others[0]}). Choose another folder.")


def require_room_in(folder: Path, size: int) -> None:
    """What an interrupted conversion left will be cleared, so it counts as room."""
    left = sum(manifest.weight_sizes(folder).values())
    left += sum(path.stat().st_size for path in folder.glob(SHARDS))
    require_room(folder, size - left, "Free some, or choose a folder on another disk.")


def check_tokenizer(source: Source) -> None:
    """Try the tokenizer now, so that a fault shows before the user deletes the source."""
    if (source.of_tokenizer.folder / TOKENIZER).exists():
        Chat(load_tokenizer(source)).prompt("")
    else:
        logger.warning("%s has no %s, so the result has no tokenizer.", source.name, TOKENIZER)


@contextmanager
def filling(folder: Path) -> Iterator[None]:
    """Be the only writer of a cleared folder, which is marked as unfinished until the end."""
    with claimed(folder):
        refuse_used(folder)  # now that no other process can be writing
        (folder / manifest.UNFINISHED).touch()
        if (folder / manifest.WEIGHTS).exists():
            shutil.rmtree(folder / manifest.WEIGHTS)
        for pattern in (*DESCRIPTION, INDEX, SHARDS, RECIPE):
            for path in list(folder.glob(pattern)):
                path.unlink()
        yield
        (folder / manifest.UNFINISHED).unlink()


def copy_files(source: Source, folder: Path, names: Iterable[str]) -> list[str]:
    """Copy those of these files that the source has, and return their names."""
    names, own = list(names), source.of_tokenizer
    try:
        for each in {source, own}:
            each.fetch(name for name in names if name in OTHER_TOKENIZER_FILES)
    except InputError as problem:
        logger.warning("Any tokenizer.model or vocab.json is left out. %s", problem)

    def path_of(name: str) -> Path:
        """The base's tokenizer.model serves an adapter whose tokenizer was saved without one."""
        is_lacking = name in OTHER_TOKENIZER_FILES and not (own.folder / name).exists()
        return (source if is_lacking or name in (CONFIG, GENERATION_CONFIG) else own).folder / name

    present = [name for name in names if path_of(name).exists()]
    for name in present:
        shutil.copyfile(path_of(name), folder / name)
    return present
