"""Keeps a user's text as text, where it spells a chat template's token such as `<|im_end|>`."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# Unicode keeps these two for a program's internal use.
_ESCAPE, _ALIAS = "\ufdd0", "\ufdd1"


class Escaped(str):
    """A text in which some control tokens are only text. `escaped` has a mark before those."""

    escaped: str


class ControlTokens:
    """The special tokens, and the other added tags that the chat template names, `but` these."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, but: Collection[str]) -> None:
        added = tokenizer.added_tokens_decoder.items()
        tags = set(re.findall(r"<[^<>]+>|\[/?\w+]", str(tokenizer.chat_template)))
        self._tokenizer = tokenizer
        self._ids = {
            t.content: id
            for id, t in added
            if (t.special or t.content in tags) and t.content not in but
        }
        spellings = "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)"
        self._pattern = re.compile(f"({_ESCAPE}?)({spellings})")

    def escape(self, text: str) -> str:
        return self._pattern.sub(rf"{_ESCAPE}\2", text)

    def shown(self, escaped: str) -> str:
        """Without its marks, and remembering them if it has any."""
        if _ESCAPE not in escaped:
            return escaped
        text = Escaped(self._pattern.sub(r"\2", escaped))
        text.escaped = escaped
        return text

    def encode(self, text: Escaped) -> list[int]:
        """In one call, since a tokenizer may put a space before each piece that it is given."""
        tokenizer, original_ids = self._with_aliases
        aliased = self._pattern.sub(lambda m: m[2] if m[1] else self._alias(m[2]), text.escaped)
        ids = tokenizer.encode(aliased, add_special_tokens=False).ids
        return [original_ids.get(id, id) for id in ids]

    def _alias(self, token: str) -> str:
        return f"{_ALIAS}{self._ids[token]}{_ALIAS}"

    @cached_property
    def _with_aliases(self) -> tuple[Any, dict[Any, int]]:
        """A copy of the tokenizer that knows the control tokens only by their aliases."""
        from tokenizers import AddedToken, Tokenizer

        copy, ids = (
            Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str()),
            [*self._ids.values()],
        )
        tokens = map(self._tokenizer.added_tokens_decoder.__getitem__, ids)
        aliases = [
            AddedToken(self._alias(t.content), lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
            for t in tokens
        ]
        copy.add_special_tokens(list(self._ids))
        copy.add_tokens(aliases)
        copy.encode_special_tokens = True
        copy.no_truncation()
        copy.no_padding()
        return copy, {copy.token_to_id(a.content): id for a, id in zip(aliases, ids, strict=True)}
