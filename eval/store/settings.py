"""Which settings may change when a run is carried on in its folder."""

import logging
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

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
_OF_SOME_METHODS = (*_PROMPTS, "max_new_tokens", "cot_tokens", "voting")


def model_name(settings: Settings) -> str:
    return Path(settings["model"]).name


def task_name(settings: Settings) -> str:
    return Path(settings["data"]).name if "data" in settings else str(settings["task"])


def task_settings(settings: Settings, methods: Iterable[str]) -> Settings:
    """The settings that decide how these methods ask and grade a given item, on any model."""
    asked = {"match": settings["match"]}
    asked |= {name: settings.get(name, unused) for name, unused in _UNLESS_GIVEN.items()}
    asked["use of a chat template"] = settings.get("chat_template") is not None
    asked |= {name: settings[name] for name in _OF_THE_HARNESS if name in settings}
    in_use = _in_use(methods, settings["match"]) & settings.keys()
    return asked | {name: settings[name] for name in _OF_SOME_METHODS if name in in_use}


def _in_use(methods: Iterable[str], match: str) -> set[str]:
    """Those settings of some methods only that the records of these methods depend on."""
    names = set()
    for method in methods:
        names.add(style_of(method).value)
        if is_reasoning(method):
            names.add("cot_tokens")
        elif match not in BY_PROBABILITY:
            names.add("max_new_tokens")
        if is_vote(method):
            names.add("voting")
    return names


def _refuse_other_flags(stored: Settings, asked: Settings, in_use: set[str], folder: Path) -> None:
    """Refuse flags that differ from the run's, naming at once all that would carry it on."""
    names = [name for name in _FLAGS if name in in_use]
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


def merged_settings(
    stored: Settings, asked: Settings, recorded: Iterable[str], folder: Path
) -> Settings:
    """Merge the stored settings with the requested ones.

    `recorded` names the methods that have records. A change that affects those is refused.
    """

    def refuse(held: str) -> NoReturn:
        raise InputError(f"{folder} holds {held}. It is left as it is; choose another folder.")

    def require_same(name: str, old: object, new: object) -> None:
        if old != new:
            refuse(f"a run with {name} {quote(old)}, not {quote(new)}")

    joined = dict(stored)
    recorded = set(recorded)
    of_records = _in_use(recorded, stored["match"])
    of_both = of_records & _in_use(asked["methods"], stored["match"])
    _refuse_other_flags(stored, asked, of_both, folder)
    token_limits = stored["budgets"].items()  # keyed by "STYLE, length N"
    joined["budgets"] = {key: size for key, size in token_limits if key.split(",")[0] in of_records}
    for name, unused in _UNLESS_GIVEN.items():
        if recorded or "texts" in stored:
            require_same(name, stored.get(name, unused), asked.get(name, unused))
        joined.pop(name, None)
    for name in _OF_A_TUNING:
        require_same(name, stored.get(name), asked.get(name))
    for name, new in asked.items():
        old: Any = joined.get(name)
        if name in of_both:
            require_same(name, old, new)
        elif name in _OF_SOME_METHODS:
            if name not in of_records:
                joined[name] = new
        elif name == "methods":
            joined[name] = list(dict.fromkeys(old + new))
        elif name == "lengths":
            joined[name] = sorted({*old, *new})
        elif name in ("parts", "fitted_on"):  # the paper's lengths by part, and hashes by method
            old = old or {}
            joined[name] = old | {key: sorted({*old.get(key, ()), *new[key]}) for key in new}
        elif name == "samples":
            joined[name] = max(old, new)
        elif name == "digests":
            if changed := [part for part in new if part in old and old[part] != new[part]]:
                refuse(f"a run of a model whose {changed[0]} had other contents")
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
        elif name in ("generation", "harness_digest"):
            # Version 2 has only the digest, which a change to the task's filters alters too.
            compared = "generation" if "generation" in stored else "harness_digest"
            if name == compared:
                require_same(name, old, new)
            joined[name] = new
        elif name == "texts" and old != new:
            refuse(
                "a search whose prompts or answers had other tokens: a row has changed, or an "
                "earlier release joined or ended them in a way that has been corrected"
            )
        elif name == "trained_reply_ends" and old is None:
            refuse("a training by an earlier release, which taught replies another end or none")
        elif name not in LOCATION_KEYS:
            require_same(name, old, new)
    return joined
