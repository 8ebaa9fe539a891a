"""Text <-> token ids. The only module that knows transformers' tokenizers."""

from __future__ import annotations

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from jinja2 import TemplateError

from jaxloop.checkpoint.source import DESCRIPTION, TOKENIZER, Source
from jaxloop.errors import InputError, quote
from jaxloop.files import read_json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

logger = logging.getLogger(__name__)

# Unless given a date, Llama 3.2's template tells today's, and every prompt changes overnight.
_DATE = "26 Jul 2024"  # Llama 3.1's


def load_tokenizer(
    source: str | os.PathLike[str] | Source, *, revision: str | None = None
) -> PreTrainedTokenizerFast:
    """The transformers tokenizer of a hub id, a Hugging Face folder or a converted folder.

    It follows the checkpoint's tokenizer.json, where `AutoTokenizer` may swap in other rules.
    """
    from transformers import PreTrainedTokenizerFast  # slow, so a bad flag is refused first

    source = Source.find(source, revision)
    if not (source.folder / TOKENIZER).is_file():
        raise InputError(f"{source.name} has no {TOKENIZER}. Save the model's tokenizer there.")
    try:
        return PreTrainedTokenizerFast.from_pretrained(source.folder, local_files_only=True)
    except Exception as error:  # the tokenizers library raises a bare Exception
        for name in DESCRIPTION:  # transformers' errors do not name the file; ours do
            if name.endswith(".json") and (source.folder / name).exists():
                read_json(source.folder / name)
        raise InputError(f"Cannot read the tokenizer of {source.name}: {error!r}.") from error


class Chat:
    """One user's turn in, the reply's text out. With `raw`, no chat template is applied."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, *, raw: bool = False) -> None:
        self._tokenizer, self.raw = tokenizer, raw
        self.templated = not raw and bool(tokenizer.chat_template)
        if not raw and not self.templated:
            logger.warning("The model has no chat template, so prompts go in as plain text.")

    @property
    def fingerprint(self) -> str:
        """A hash of the vocabulary."""
        vocabulary = json.dumps(self._tokenizer.get_vocab(), sort_keys=True)
        return hashlib.sha256(vocabulary.encode()).hexdigest()[:16]

    def prompt(self, message: str, *, thinking: bool = False) -> str:
        """The exact text for the tokenizer. Without `thinking`, Qwen3 is told to answer at once."""
        return self._render(message, thinking=thinking) if self.templated else message

    @cached_property
    def gap(self) -> str:
        """The space that stands before a reply: in plain text, and in templates like Mistral's."""
        return " " if not self.templated or " ~" in self._render("?", "~") else ""

    def _render(self, *turns: str, thinking: bool = False) -> str:
        roles = zip(("user", "assistant"), turns, strict=False)
        try:
            text: str = self._tokenizer.apply_chat_template(
                [{"role": role, "content": content} for role, content in roles],
                tokenize=False,
                add_generation_prompt=len(turns) == 1,
                enable_thinking=thinking,
                date_string=_DATE,
            )
        except TemplateError as error:
            raise InputError(
                f"The chat template failed, in {self._tokenizer.name_or_path}: {error}"
            ) from error
        return text

    def encode(self, prompt: str) -> list[int]:
        try:
            prompt.encode()
        except UnicodeEncodeError as error:  # stray bytes on a command line
            raise InputError(f"The prompt {quote(prompt)} is not valid Unicode.") from error
        # A template writes its own BOS, if the model wants one.
        special = not self.templated
        return list(self._tokenizer.encode(prompt, add_special_tokens=special, verbose=False))

    def encode_after(self, prompt: str, answer: str) -> list[int]:
        """The answer's ids as they are after the prompt, unless a token would span the two."""
        start, whole = self.encode(prompt), self.encode(prompt + answer)
        if whole[: len(start)] == start:
            return whole[len(start) :]
        return list(self._tokenizer.encode(answer, add_special_tokens=False, verbose=False))

    def end_of_turn(self, stop_ids: Sequence[int]) -> list[int]:
        """The tokenizer's own end if it is among these, or else the first of them, if any."""
        own = self._tokenizer.eos_token_id
        return [own] if own in stop_ids else list(stop_ids[:1])

    def token(self, id: int) -> str:
        """Its text, even if it is special."""
        return self._tokenizer.decode([id], clean_up_tokenization_spaces=False) or f"<{id}>"

    def decode(self, ids: list[int]) -> str:
        """Special tokens, and spare ids that the tokenizer has no text for, are left out."""
        text: str = self._tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text
