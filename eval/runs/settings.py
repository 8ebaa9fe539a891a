"""Which settings may change when a run is carried on in its folder."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from eval.methods import VOTE, Style, is_reasoning, style_of
from jaxloop.errors import InputError, quote

logger = logging.getLogger(__name__)

Settings = dict[str, Any]

# These may change on resuming: the fingerprint and the stored records check what they point to.
LOCATION_KEYS = ("model", "revision", "data")
# These are stored only when they are used.
_UNLESS_GIVEN: Settings = {"shots": 0, "shots_digest": None, "stop": []}


def _has_style(style: str, method: str) -> bool:
    return style_of(method) == style


_ONLY_FOR: dict[str, Callable[[str], bool]] = {  # a setting -> whether a method uses it
    **{style.value: partial(_has_style, style) for style in Style},
    "max_new_tokens": lambda method: not is_reasoning(method),
    "cot_tokens": is_reasoning,
    "voting": VOTE.__eq__,
}


def merged_settings(
    stored: Settings, asked: Settings, recorded: Iterable[str], folder: Path
) -> Settings:
    """Merge the stored and the requested settings. Refuses a change to the `recorded` methods."""

    def require_same(name: str, old: object, new: object) -> None:
        if old != new:
            raise InputError(
                f"{folder} holds a run with {name} {quote(old)}, not {quote(new)}. "
                "It is left as it is; choose another folder."
            )

    joined, recorded, styles = dict(stored), set(recorded), set(map(style_of, recorded))
    joined["budgets"] = {k: v for k, v in stored["budgets"].items() if k.split(",")[0] in styles}
    for name, unused in _UNLESS_GIVEN.items():
        if recorded or "texts" in stored:
            require_same(name, stored.get(name, unused), asked.get(name, unused))
        joined.pop(name, None)
    for name, new in asked.items():
        old: Any = joined.get(name)
        if name in _ONLY_FOR:
            if not any(map(_ONLY_FOR[name], recorded)):
                joined[name] = new
            elif any(map(_ONLY_FOR[name], asked["methods"])):
                require_same(name, old, new)
        elif name == "methods":
            joined[name] = list(dict.fromkeys(old + new))
        elif name == "lengths":
            joined[name] = sorted({*old, *new})
        elif name == "parts":  # of the paper, each with its lengths
            joined[name] = old | {part: sorted({*old.get(part, ()), *new[part]}) for part in new}
        elif name == "samples":
            joined[name] = max(old, new)
        elif name == "digests":
            old = old or {}  # the first release stored none
            for part in (part for part in new if part in old and old[part] != new[part]):
                raise InputError(
                    f"{folder} holds a run of a model whose {part} had other contents. It is left "
                    "as it is; choose another folder."
                )
            if unchecked := [part for part in new if part not in old]:
                logger.warning(
                    "%s has no hash of the model's %s, so a small change since it was started "
                    "would go unnoticed.",
                    *(folder, " or ".join(unchecked)),
                )
            joined[name] = old | new
        elif name == "config":
            for key in old | new:
                require_same(f"config[{key}]", old.get(key), new.get(key))
        elif name in ("budgets", "scales", "constant_by_length"):
            for key in (key for key in old if key in new):
                require_same(f"{name}[{key}]", old[key], new[key])
            joined[name] = old | new
        elif name == "fingerprint":
            require_same(f"the model {stored['model']}, of fingerprint", old, new)
        elif name in (*_UNLESS_GIVEN, "data_digest"):  # a file may grow: the runner checks its rows
            joined[name] = new
        elif name == "match" and old != new and "data" in stored:
            raise InputError(
                f"{folder} holds a run with match {quote(old)}, not {quote(new)}. Carry it on with "
                f"--match {old}, or choose another folder."
            )
        elif name == "texts" and old != new:
            raise InputError(
                f"{folder} holds a search whose prompts or answers had other tokens: a row has "
                "changed, or an earlier release joined or ended them in a way that has been "
                "corrected. It is left as it is; choose another folder."
            )
        elif name not in LOCATION_KEYS:
            require_same(name, old, new)
    return joined
