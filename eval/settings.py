"""Which settings may change when a run is carried on in its folder."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from eval.methods import is_reasoning
from jaxloop.errors import InputError, quote

Settings = dict[str, Any]

# The fingerprint says which weights these are, under whatever path or commit they were found.
_LABELS = ("model", "revision")
_ONLY_FOR = {  # whether a method reasons -> the settings that only such methods use
    False: ("prompt", "max_new_tokens", "max_new_tokens_by_length"),
    True: ("cot_prompt", "cot_tokens", "cot_tokens_by_length"),
}


def carried_on(
    stored: Settings, asked: Settings, recorded: Iterable[str], folder: Path
) -> Settings:
    """The settings of both runs together. Refuses any that would change the `recorded` methods."""

    def require_same(name: str, old: object, new: object) -> None:
        if old != new:
            raise InputError(
                f"{folder} holds a run with {name} {quote(old)}, not {quote(new)}. "
                "It is left as it is; choose another folder."
            )

    joined, asked = dict(stored), dict(asked)
    kinds = set(map(is_reasoning, recorded))
    for reasoning, names in _ONLY_FOR.items():
        if reasoning not in kinds:
            joined |= {name: asked[name] for name in names if name in asked}
        elif reasoning not in map(is_reasoning, asked["methods"]):
            asked = {name: value for name, value in asked.items() if name not in names}

    for name, new in asked.items():
        old: Any = joined.get(name)
        if name == "methods":
            joined[name] = list(dict.fromkeys(old + new))
        elif name == "lengths":
            joined[name] = sorted({*old, *new})
        elif name == "samples":
            joined[name] = max(old, new)
        elif name == "config" or name.endswith("_by_length"):
            for key in (key for key in old if key in new):
                require_same(f"{name}[{key}]", old[key], new[key])
            joined[name] = old | new
        elif name == "fingerprint":
            require_same(f"the model {stored['model']}, of fingerprint", old, new)
        elif name not in _LABELS:
            require_same(name, old, new)
    return joined
