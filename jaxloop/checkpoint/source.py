"""A hub id or a folder -> local files. Imports no JAX."""

from __future__ import annotations

import errno
import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partialmethod
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from jaxloop.checkpoint import manifest
from jaxloop.errors import InputError, quote, require_integer
from jaxloop.schedule.notation import MAX_STEPS
from jaxloop.utils.files import local_path, read_json, require_room

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
NO_ADAPTER = "none"  # as `adapter`: load the weights alone, though an adapter lies beside them
TOKENIZER_FILES = (
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    CHAT_TEMPLATE,
)
# jaxloop reads none of these, but other tools need them beside an exported model.
OTHER_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "chat_template.json")
# All that describes a model, besides its weights. A converted folder keeps copies.
DESCRIPTION = (CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES, *OTHER_TOKENIZER_FILES)

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_OTHER_FORMATS = {
    r".*\.gguf": "a GGUF file. Use the model's original safetensors release",
    r"(pytorch|adapter)_model.*\.bin|.*\.pth?": (
        "pickled PyTorch weights, which jaxloop never loads. "
        "Save them as safetensors with transformers' save_pretrained"
    ),
}


@dataclass(frozen=True)
class Source:
    """A checkpoint whose small files are on disk. A hub's weights come with `fetch`."""

    name: str  # the hub id, or the folder's absolute path
    folder: Path
    commit: str | None = None  # None for a local folder
    adapter: Source | None = None  # a LoRA adapter, to merge into these weights
    is_adapter_chosen: bool = field(default=False, compare=False)  # the user named one, or none

    @classmethod
    def find(
        cls,
        source: str | os.PathLike[str] | Source,
        revision: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
    ) -> Source:
        """The checkpoint of a hub id or a folder. For an adapter, its base with that adapter."""
        base = source if isinstance(source, Source) else cls._locate(source, revision)._with_base()
        if adapter is None:
            return base
        if base.adapter is not None:
            raise InputError(
                f"{base.adapter.name} is an adapter already. Leave out --adapter, or give the "
                f"base, {base.name}, as --model."
            )
        if adapter == NO_ADAPTER:
            return replace(base, is_adapter_chosen=True)
        chosen = cls._locate(adapter, None)
        if not (chosen.folder / ADAPTER_CONFIG).is_file():
            raise InputError(f"{chosen.name} has no {ADAPTER_CONFIG}, so it is not a PEFT adapter.")
        return replace(base, adapter=chosen, is_adapter_chosen=True)

    def require_adapter_choice(self) -> None:
        """Refuse weights with an adapter beside them, until the user says whether to merge it."""
        files = (self.folder / name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS))
        if self.is_adapter_chosen or not any(path.exists() for path in files):
            return
        cause = f"{self.name} holds both full weights and an adapter, which may be merged already."
        if self.adapter is not None:
            raise InputError(
                f"{cause} To merge only {self.adapter.name} into those weights, give it as "
                "--adapter and them as --model (in Python, as adapter= and the source)."
            )
        raise InputError(
            f"{cause} With it as --model, give --adapter {self.name} to merge the adapter, or "
            f"--adapter {NO_ADAPTER} for the weights alone (in Python, adapter={self.name!r} or "
            f"adapter={NO_ADAPTER!r})."
        )

    @property
    def full_name(self) -> str:
        return self.with_adapters_name(self.name)

    def with_adapters_name(self, name: str) -> str:
        return name if self.adapter is None else f"{name} with the adapter {self.adapter.name}"

    @property
    def of_tokenizer(self) -> Source:
        """The source of the tokenizer: the adapter, if it was saved with one, or else the base."""
        adapter = self.adapter
        return adapter if adapter and (adapter.folder / TOKENIZER).exists() else self

    def holding(self, name: str) -> Source:
        """The source whose copy of a file of `DESCRIPTION` counts: the adapter, or the base."""
        adapter = self.adapter
        if adapter is None or name in (CONFIG, GENERATION_CONFIG):
            return self
        if name in (CHAT_TEMPLATE, *OTHER_TOKENIZER_FILES) and (adapter.folder / name).exists():
            return adapter
        return self if name in OTHER_TOKENIZER_FILES else self.of_tokenizer

    def _with_base(self) -> Source:
        """This source or, if it is only an adapter, its base with that adapter.

        Trainers leave config.json beside an adapter, and an adapter beside merged weights.
        """
        if (self.folder / CONFIG).is_file() and not self._has_only_an_adapter():
            return self
        if not (self.folder / ADAPTER_CONFIG).is_file():
            raise self.lacks(CONFIG)
        config = read_json(self.folder / ADAPTER_CONFIG)
        try:
            base = self._locate(config.get("base_model_name_or_path") or "", config.get("revision"))
            if not (base.folder / CONFIG).is_file():
                raise base.lacks(CONFIG)
        except InputError as problem:
            raise InputError(
                f"{self.name} is a LoRA adapter, whose base was not found. {problem} "
                "Or give the base as --model, and this as --adapter."
            ) from None
        return replace(base, adapter=self)

    def _has_only_an_adapter(self) -> bool:
        weights = {INDEX, SINGLE_FILE, manifest.MANIFEST}
        if any((self.folder / name).exists() for name in weights):
            return False
        files = self.files()
        return ADAPTER_CONFIG in files and weights.isdisjoint(files)

    def files(self) -> list[str]:
        if self.commit:
            with suppress(Exception):  # offline, the cached files are all we know of
                return hub.HfApi().list_repo_files(self.name, revision=self.commit)
        return [path.name for path in self.folder.glob("*")]

    @classmethod
    def _locate(cls, source: str | os.PathLike[str], revision: str | None) -> Source:
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"Give a hub id or a folder, not a {type(source).__name__}.")
        name = os.fspath(source)
        path = local_path(name)
        if name and path.is_dir():
            if revision is not None:
                raise InputError(f"A revision pins a hub id, and {quote(name)} is a local folder.")
            _refuse_broken_links(path)
            manifest.refuse_incomplete(path)
            return cls(str(path.resolve()), path.resolve())
        if path.is_file():
            _refuse_other_formats(name, [path.name])
            raise InputError(f"{quote(name)} is a file. Give the folder that holds the checkpoint.")
        if not _HUB_ID.fullmatch(name):
            raise InputError(
                f"There is no folder {quote(name)}. Give a checkpoint's folder, or a hub id such "
                "as Qwen/Qwen2.5-7B-Instruct."
            )
        small = [CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES, INDEX, ADAPTER_CONFIG]
        folder = Path(_download(name, revision, small, tqdm_class=_NoBar))
        return cls(name, folder, folder.name)

    def fetch(self, files: Iterable[str]) -> None:
        """Download those of `files` that the hub has and the disk lacks."""
        missing = [file for file in files if not (self.folder / file).exists()]
        if self.commit and missing:
            listed = _download(self.name, self.commit, missing, dry_run=True, tqdm_class=_NoBar)
            size = sum(file.file_size for file in listed if file.will_download)
            require_room(self.folder, size, "Free some, or move the hub's cache with HF_HOME.")
            _download(self.name, self.commit, missing)

    def lacks(self, file: str) -> InputError:
        """The error for a missing file. Raises a better one if the source is in another format."""
        _refuse_other_formats(self.name, self.files())
        return InputError(f"{self.name} has no {file}. Is it a whole Hugging Face checkpoint?")


class _NoBar(tqdm):
    __init__ = partialmethod(tqdm.__init__, disable=True)


def _download(name: str, revision: str | None, files: list[str], **options: Any) -> Any:
    patterns = [glob.escape(file) for file in files]
    try:
        return hub.snapshot_download(name, revision=revision, allow_patterns=patterns, **options)
    except errors.GatedRepoError as error:
        raise _hub_error(name, "is gated. Accept its terms and run `hf auth login`") from error
    except errors.RevisionNotFoundError as error:
        raise _hub_error(name, f"has no revision {quote(revision)}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise _hub_error(name, "is unknown or private, and is not a folder either") from error
    except Exception as error:  # the hub's client raises whatever its HTTP library does
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise InputError(
                f"Cannot store {name} in the hub's cache: {error}. HF_HOME moves the cache."
            ) from error
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        problem = f"is not a folder or in the cache, and the hub is unreachable ({cause})"
        raise _hub_error(name, problem) from error


def _hub_error(name: str, problem: str) -> InputError:
    return InputError(f"The hub id {quote(name)} {problem}. A local folder works too.")


def _refuse_broken_links(folder: Path) -> None:
    for path in sorted(folder.iterdir()):
        if not path.exists() and (path.name in DESCRIPTION or ".safetensors" in path.name):
            raise InputError(f"{path} is a broken link. Copy out of the hub's cache with cp -rL.")


def _refuse_other_formats(name: str, files: list[str]) -> None:
    for pattern, what in _OTHER_FORMATS.items():
        for file in files:
            if re.fullmatch(pattern, file):
                raise InputError(f"{name} holds {file}, {what}.")


def replicated_layers(source: Source) -> list[int] | None:
    """The base's layer that each layer of the adapted model copies, under `layer_replication`."""
    if source.adapter is None:
        return None
    ranges = read_json(source.adapter.folder / ADAPTER_CONFIG).get("layer_replication")
    if not ranges:
        return None
    if not isinstance(ranges, list) or not all(map(_is_pair, ranges)):
        raise InputError(
            f"The adapter's layer_replication {quote(ranges)} is not a list of ranges."
        )
    path: list[int] = []
    for start, stop in ranges:
        start = require_integer("A start in layer_replication", start, 0, MAX_STEPS)
        stop = require_integer("An end in layer_replication", stop, start + 1, MAX_STEPS)
        path += range(start, stop)
        require_integer("The depth under layer_replication", len(path), most=MAX_STEPS)
    return path


def _is_pair(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2
