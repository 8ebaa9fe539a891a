"""Text <-> token ids. With `control_tokens` and `conversation`, all that knows a tokenizer."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import accumulate
from typing import TYPE_CHECKING

from jaxloop.checkpoint.control_tokens import ControlTokens, Escaped
from jaxloop.checkpoint.conversation import (
    ASSISTANT,
    DATE,
    USER,
    Message,
    rendered,
    turn,
    without_system_role,
)
from jaxloop.checkpoint.source import CHAT_TEMPLATE, DESCRIPTION, TOKENIZER, Source
from jaxloop.errors import InputError, quote
from jaxloop.utils.files import read_json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

logger = logging.getLogger(__name__)

THOUGHTS = {  # the marker that opens a thought -> the one that ends it
    "<think>": "</think>",  # Qwen, SmolLM3, OLMo, DeepSeek and most others
    "[THINK]": "[/THINK]",  # Mistral
    "<seed:think>": "</seed:think>",  # Seed-OSS
    "<thought>": "</thought>",  # EXAONE Deep
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThinker
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command A
    "◁think▷": "◁/think▷",  # Kimi
}
_AROUND_THOUGHTS = (*THOUGHTS, *THOUGHTS.values())

_ANSWERED = [turn(USER, "?"), turn(ASSISTANT, "~")]  # shows what a template writes around a reply
_PIECE = 100_000  # a longer text is first counted in pieces of so many characters


def load_tokenizer(
    source: str | os.PathLike[str] | Source, *, revision: str | None = None
) -> PreTrainedTokenizerFast:
    """The transformers tokenizer of a hub id, a Hugging Face folder or a converted folder.

    Args:
        source: As in `load`.
        revision: A branch, tag or commit of a hub id.

    Returns:
        A tokenizer that follows the checkpoint's tokenizer.json, where `AutoTokenizer` may swap in
        other rules.

    Example:
        >>> tokenizer = jaxloop.load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> tokenizer.decode(tokenizer.encode("Hello"))
        'Hello'
    """
    from transformers import PreTrainedTokenizerFast  # slow, so a bad flag is refused first

    checkpoint = Source.find(source, revision)
    source = checkpoint.of_tokenizer
    template = checkpoint.holding(CHAT_TEMPLATE).folder / CHAT_TEMPLATE
    if not (source.folder / TOKENIZER).is_file():
        raise InputError(f"{source.name} has no {TOKENIZER}. Save the model's tokenizer there.")
    try:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(source.folder, local_files_only=True)
        if template.parent != source.folder:
            tokenizer.chat_template = template.read_text("utf-8")
        return tokenizer
    except Exception as error:  # the tokenizers library raises a bare Exception
        for name in DESCRIPTION:  # transformers' errors do not name the file; ours do
            if name.endswith(".json") and (source.folder / name).exists():
                read_json(source.folder / name)
        raise InputError(f"Cannot read the tokenizer of {source.name}: {error!r}.") from error


class Chat:
    """One user's turn in, the reply's text out. With `raw`, no chat template is applied.

    A text that is far longer than `context` tokens is refused before all of it is tokenised.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, *, raw: bool = False, context: int | None = None
    ) -> None:
        self._tokenizer, self.raw, self._context = tokenizer, raw, context
        self._control = ControlTokens(tokenizer, but=_AROUND_THOUGHTS)
        self._token_texts: dict[int, str] = {}
        self.templated = not raw and bool(tokenizer.chat_template)
        if not raw and not self.templated:
            logger.warning("The model has no chat template, so prompts go in as plain text.")

    @property
    def fingerprint(self) -> str:
        """A hash of the vocabulary."""
        vocabulary = json.dumps(self._tokenizer.get_vocab(), sort_keys=True)
        return hashlib.sha256(vocabulary.encode()).hexdigest()[:16]

    @cached_property
    def digests(self) -> dict[str, str]:
        """Hashes of the tokenizer's rules and of the chat template, which `fingerprint` omits."""
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        rules = json.loads(backend.to_str()) if backend else {}
        rules |= dict.fromkeys(("version", "padding", "truncation"))  # none is a rule
        rules["ends"] = self._tokenizer.bos_token_id, self._tokenizer.eos_token_id
        parts = {"tokenizer": rules, "chat template": self._tokenizer.chat_template}
        texts = {name: json.dumps(part, sort_keys=True).encode() for name, part in parts.items()}
        return {name: hashlib.sha256(text).hexdigest()[:16] for name, text in texts.items()}

    def prompt(self, turns: str | Sequence[Message], *, thinking: bool = False) -> str:
        """The exact text for the tokenizer, from a user's message or a whole conversation.

        Without `thinking`, Qwen3 is told to answer at once. In a chat, a control token that a
        message spells stays text. In plain text, a reply follows its message directly, and a blank
        line stands before each further message.
        """
        turns = [turn(USER, turns)] if isinstance(turns, str) else turns
        if self.templated:
            escaped = [
                turn(message["role"], self._control.escape(message["content"])) for message in turns
            ]
            return self._control.shown(self._render(escaped, thinking=thinking))
        first, *others = without_system_role(turns)
        pieces = [first["content"]]
        for message in others:
            gap = "" if message["role"] == ASSISTANT else "\n\n"
            pieces.append(gap + message["content"])
        return "".join(pieces)

    def joined(self, prompt: str, text: str) -> str:
        """`prompt + text`, where the control tokens that were text in either stay text."""
        escaped = "".join(getattr(piece, "escaped", piece) for piece in (prompt, text))
        return self._control.shown(escaped)

    def gap_after(self, prompt: str) -> str:
        """The space, if any, with which a reply to this prompt begins."""
        return "" if prompt[-1:].isspace() else self._gap

    @cached_property
    def _gap(self) -> str:
        """The text before a reply: a space in plain text, and in templates like Mistral's."""
        return " " if not self.templated or " ~" in self._render(_ANSWERED) else ""

    def _render(self, turns: Sequence[Message], *, thinking: bool = False) -> str:
        return rendered(
            self._tokenizer,
            turns,
            add_generation_prompt=turns[-1]["role"] == USER,
            enable_thinking=thinking,
            date_string=DATE.strftime("%d %b %Y"),
        )

    def encode(self, prompt: str, *, as_plain_text: bool = False) -> list[int]:
        try:
            prompt.encode()
        except UnicodeEncodeError as error:  # stray bytes on a command line
            raise InputError(f"The prompt {quote(prompt)} is not valid Unicode.") from error
        self._refuse_far_too_long(prompt)
        if isinstance(prompt, Escaped):
            return self._control.encode(prompt)
        # A template writes its own BOS, if the model wants one.
        special = as_plain_text or not self.templated
        return list(self._tokenizer.encode(prompt, add_special_tokens=special, verbose=False))

    def encode_after(self, prompt: str, answer: str) -> list[int]:
        """The answer's ids as they are after the prompt, unless a token would span the two.

        Only the prompt's last word can change them, so the rest is not tokenised again.
        """
        ending = self._control.shown(_last_word(getattr(prompt, "escaped", prompt)))
        start = self.encode(ending)
        whole = self.encode(self.joined(ending, answer))
        if whole[: len(start)] == start:
            return whole[len(start) :]
        if isinstance(answer, Escaped):
            return self._control.encode(answer)
        return list(self._tokenizer.encode(answer, add_special_tokens=False, verbose=False))

    def as_text(self, answer: str) -> str:
        """The answer, marked so that `encode_after` keeps any control token in it as text."""
        return self._control.shown(self._control.escape(answer))

    def _refuse_far_too_long(self, text: str) -> None:
        """Refuse a text of over twice the context, by counting its tokens in pieces.

        Tokenising it whole would take over 100 bytes of memory for each character.
        """
        if self._context is not None and len(text) > _PIECE:
            pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
            counts = accumulate(
                len(self._tokenizer.encode(piece, verbose=False)) for piece in pieces
            )
            if any(count > 2 * self._context for count in counts):
                raise InputError(
                    f"The text {quote(text[:40])}, of {len(text):,} characters, would pass the "
                    f"model's context limit of {self._context} tokens. Shorten it."
                )

    def end_of_turn(self, stop_ids: Sequence[int]) -> list[int]:
        """The token that ends a reply, if any: the template's, the tokenizer's, or a config's."""
        return self.stop_ids(stop_ids)[:1]

    def end_of_text(self, stop_ids: Sequence[int]) -> list[int]:
        """The token that ends plain text, if any: the tokenizer's, or else `end_of_turn`."""
        end = self._tokenizer.eos_token_id
        return self.end_of_turn(stop_ids) if end is None else [end]

    def stop_ids(self, configured: Sequence[int], stops: Iterable[str] = ()) -> list[int]:
        """The `configured` stop ids, with the end tokens that only the tokenizer's files name.

        Of `stops`, the special tokens count too, because a decoded reply does not show them.
        """
        special = (id for id, text in self._special.items() if text in stops)
        ids = (self._templates_end, self._tokenizer.eos_token_id, *configured, *special)
        return [id for id in dict.fromkeys(ids) if id is not None]

    @cached_property
    def _templates_end(self) -> int | None:
        """The added token that the chat template writes after a reply."""
        if self._tokenizer.chat_template:
            with suppress(InputError):  # a template may refuse a chat that ends with a reply
                _, reply, after = self._render(_ANSWERED).rpartition("~")
                ids: list[int] = self._tokenizer.encode(after.strip(), add_special_tokens=False)
                if reply and ids and ids[0] in self._tokenizer.added_tokens_decoder:
                    return ids[0]
        return None

    @cached_property
    def _special(self) -> dict[int, str]:
        """The tokens that a reply's text leaves out. It keeps those around a thought."""
        return {
            id: token.content
            for id, token in self._tokenizer.added_tokens_decoder.items()
            if token.special and token.content not in _AROUND_THOUGHTS
        }

    def is_special(self, id: int) -> bool:
        return id in self._special

    def token(self, id: int) -> str:
        """One token's text as it stands within a text, even if it is a special token."""
        if id not in self._token_texts:
            letter = self._tokenizer.encode("a", add_special_tokens=False)
            before, both = (
                self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
                for ids in (letter, [*letter, id])
            )
            self._token_texts[id] = both.removeprefix(before) or f"<{id}>"
        return self._token_texts[id]

    def token_bytes(self, id: int) -> bytes:
        """One token's bytes, which may be part of a character."""
        if "\N{REPLACEMENT CHARACTER}" in (text := self.token(id)):
            entry = str(self._tokenizer.convert_ids_to_tokens(id))
            if byte := re.fullmatch("<0x([0-9A-F]{2})>", entry):  # SentencePiece's
                return bytes.fromhex(byte[1])
            bytes_of = _bytes_by_letter()
            if all(letter in bytes_of for letter in entry):
                return bytes(bytes_of[letter] for letter in entry)
        return text.encode()

    def offsets(self, text: str) -> list[int]:
        """Where each token of a plain text begins in it. A tokenizer may leave out its space."""
        spans = self._tokenizer(text, return_offsets_mapping=True, verbose=False).offset_mapping
        ends = accumulate((end for _, end in spans), max, initial=0)
        return [
            min(start, end) if stop else end
            for (start, stop), end in zip(spans, ends, strict=False)
        ]

    def spelled(self, ids: list[int]) -> str:
        """The text of these ids, with their special tokens."""
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def decode(self, ids: list[int]) -> str:
        """The text of these ids, without special tokens or spare ids that have no text."""
        shown = [id for id in ids if id not in self._special]
        text: str = self._tokenizer.decode(shown, clean_up_tokenization_spaces=False)
        return text


@cache
def _bytes_by_letter() -> dict[str, int]:
    """How a byte-level vocabulary spells each byte."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {letter: byte for byte, letter in bytes_to_unicode().items()}


def _last_word(text: str) -> str:
    """The text's last word, with the space before it and any after it."""
    words = text.rsplit(maxsplit=1)
    if len(words) <= 1:
        return text
    start = len(text.rstrip()) - len(words[-1].rstrip())
    return text[start - 1 :]
