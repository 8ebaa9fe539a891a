"""Which settings may change when a run is carried on in its folder."""

import logging
import shlex
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from eval.grading import BY_PROBABILITY, RULES
from eval.methods import Style, is_reasoning, is_vote, style_of
from jaxloop.errors import InputError, quote

logger = logging.getLogger(__name__)

Settings = dict[str, Any]

# These may change on resuming: the fingerprint and the stored records check what they point to.
LOCATION_KEYS = ("model", "revision", "data")
# These are stored only when they are used. Each is listed with the value that it has otherwise.
_UNLESS_GIVEN: Settings = {
    "shots": 0,
    "shots_digest": None,
    "stop": [],
    "system": None,
    "reply_prefix": None,
    "max_length": None,
}
# A tuning stores these only when they are used.
_OF_A_TUNING = ("learning", "training", "hold", "train_on", "context")
# These follow the task as it is now: a file may grow, and every run grades all replies again.
_LATEST = ("data_digest", "choices", "answer_lines", "metrics")
_OF_THE_HARNESS = ("seed", "num_fewshot", "metrics", "harness_digest")
_PROMPTS = tuple(style.value for style in Style)
_FLAGS = ("max_new_tokens", "cot_tokens", *_PROMPTS)


def _has_style(style: str, method: str) -> bool:
    return style_of(method) == style


_ONLY_FOR: dict[str, Callable[[str], bool]] = {  # a setting -> whether a method uses it
    **{style.value: partial(_has_style, style) for style in Style},
    "max_new_tokens": lambda method: not is_reasoning(method),
    "cot_tokens": is_reasoning,
    "voting": is_vote,
}


def model_name(settings: Settings) -> str:
    return Path(settings["model"]).name


def task_name(settings: Settings) -> str:
    return Path(settings["data"]).name if "data" in settings else str(settings["task"])


def what_is_asked(settings: Settings, methods: Iterable[str]) -> Settings:
    """The settings that decide how these methods ask and grade a given item, on any model."""
    methods = list(methods)
    asked = {"match": settings["match"]}
    asked |= {name: settings.get(name, unused) for name, unused in _UNLESS_GIVEN.items()}
    asked["use of a chat template"] = settings.get("chat_template") is not None
    asked |= {name: settings[name] for name in _OF_THE_HARNESS if name in settings}
    for name, is_used_by in _ONLY_FOR.items():
        is_idle = name == "max_new_tokens" and settings["match"] in BY_PROBABILITY
        if name in settings and any(map(is_used_by, methods)) and not is_idle:
            asked[name] = settings[name]
    return asked


def _refuse_other_flags(
    stored: Settings, asked: Settings, recorded: set[str], folder: Path
) -> None:
    """Refuse flags that differ from the run's, naming at once all that would carry it on."""
    names = [name for name in _FLAGS if _is_in_use(name, stored, asked, recorded)]
    if "data" in stored and stored["match"] in RULES:
        names.insert(0, "match")
    changed = [name for name in names if stored.get(name) not in (None, asked.get(name))]
    if "match" in changed:  # the usual prompts follow the rule
        changed = [name for name in changed if name not in _PROMPTS]
    if changed and stored["task"] == asked["task"]:
        name = changed[0]
        flags = (f"--{flag.replace('_', '-')} {shlex.quote(str(stored[flag]))}" for flag in changed)
        raise InputError(
            f"{folder} holds a run with {name} {quote(stored[name])}, not {quote(asked.get(name))}."
            f" Carry it on with {' '.join(flags)}, or choose another folder."
        )


def _is_in_use(name: str, stored: Settings, asked: Settings, recorded: set[str]) -> bool:
    """Whether both a stored record and a method that is asked for depend on this setting."""
    if name == "max_new_tokens" and stored["match"] in BY_PROBABILITY:
        return False
    is_used_by = _ONLY_FOR[name]
    return any(map(is_used_by, recorded)) and any(map(is_used_by, asked["methods"]))


def merged_settings(
    stored: Settings, asked: Settings, recorded: Iterable[str], folder: Path
) -> Settings:
    """Merge the stored settings with the requested ones.

    `recorded` names the methods that have records. A change that affects those is refused.
    """

    def require_same(name: str, old: object, new: object) -> None:
        if old != new:
            change = f"{folder} holds a run with {name} {quote(old)}, not {quote(new)}."
            raise InputError(f"{change} It is left as it is; choose another folder.")

    joined = dict(stored)
    recorded = set(recorded)
    recorded_styles = set(map(style_of, recorded))
    _refuse_other_flags(stored, asked, recorded, folder)
    joined["budgets"] = {  # keyed by "STYLE, length N"
        key: budget
        for key, budget in stored["budgets"].items()
        if key.split(",")[0] in recorded_styles
    }
    for name, unused in _UNLESS_GIVEN.items():
        if recorded or "texts" in stored:
            require_same(name, stored.get(name, unused), asked.get(name, unused))
        joined.pop(name, None)
    for name in _OF_A_TUNING:
        require_same(name, stored.get(name), asked.get(name))
    for name, new in asked.items():
        old: Any = joined.get(name)
        if name in _ONLY_FOR:
            if not any(map(_ONLY_FOR[name], recorded)):
                joined[name] = new
            elif _is_in_use(name, stored, asked, recorded):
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
            if changed := [part for part in new if part in old and old[part] != new[part]]:
                raise InputError(
                    f"{folder} holds a run of a model whose {changed[0]} had other contents. It is "
                    "left as it is; choose another folder."
                )
            if unchecked := [part for part in new if part not in old]:
                logger.warning(
                    "%s has no hash of the model's %s, so a small change since it was started "
                    "would go unnoticed.",
                    folder,
                    " or ".join(unchecked),
                )
            joined[name] = old | new
        elif name == "config":
            for key in old | new:
                require_same(f"config[{key}]", old.get(key), new.get(key))
        elif name in ("budgets", "scales", "constant_by_length"):
            for key in old:
                if key in new:
                    require_same(f"{name}[{key}]", old[key], new[key])
            joined[name] = old | new
        elif name == "fingerprint":
            require_same(f"the model {stored['model']}, of fingerprint", old, new)
        elif name in (*_UNLESS_GIVEN, *_LATEST):
            joined[name] = new
        elif name == "fitted_on":
            old = old or {}
            joined[name] = old | {
                method: sorted({*old.get(method, ()), *new[method]}) for method in new
            }
        elif name in ("generation", "harness_digest"):
            # Version 2 has only the digest, which a change to the task's filters alters too.
            compared = "generation" if "generation" in stored else "harness_digest"
            if name == compared:
                require_same(name, old, new)
            joined[name] = new
        elif name == "texts" and old != new:
            raise InputError(
                f"{folder} holds a search whose prompts or answers had other tokens: a row has "
                "changed, or an earlier release joined or ended them in a way that has been "
                "corrected. It is left as it is; choose another folder."
            )
        elif name == "trained_reply_ends" and old is None:
            raise InputError(
                f"{folder} holds a training by an earlier release, which taught replies another "
                "end or none. It is left as it is; choose another folder."
            )
        elif name not in LOCATION_KEYS:
            require_same(name, old, new)
    return joined
