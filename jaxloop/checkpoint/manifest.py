"""The manifest of a converted folder. It is written last, so only a whole folder has one."""

from dataclasses import asdict, dataclass
from pathlib import Path

from jaxloop.errors import InputError
from jaxloop.files import read_versioned, write_json

FORMAT_VERSION = 1
MANIFEST = "jaxloop.json"
UNFINISHED = "jaxloop.unfinished"  # marks a folder that the converter began, and may clear


@dataclass(frozen=True)
class Identity:
    """Which weights these are. A converted folder answers for its source."""

    name: str  # a hub id, or a folder's absolute path
    revision: str | None  # the hub's commit
    fingerprint: str


@dataclass(frozen=True)
class Manifest:
    source: Identity
    tensors: dict[str, str]  # each tensor's name -> the Orbax checkpoint that holds it


def is_converted(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def refuse_unfinished(folder: Path) -> None:
    if (folder / UNFINISHED).exists() and not is_converted(folder):
        raise InputError(
            f"The conversion into {folder} is incomplete. Run the same convert command again."
        )


def read(folder: Path) -> Manifest:
    content = read_versioned(folder / MANIFEST, FORMAT_VERSION)
    try:
        return Manifest(Identity(**content["source"]), dict(content["tensors"]))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder / MANIFEST} is damaged. Convert the model again.") from error


def write(folder: Path, manifest: Manifest) -> None:
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **asdict(manifest)})
