"""Which settings may change when a run is carried on in its folder."""

from pathlib import Path
from typing import Any

from jaxloop.errors import InputError, quote

Settings = dict[str, Any]

# A prompt's setting -> the budgets, by length, of the methods that use it.
_PROMPTS = {"prompt": "max_new_tokens", "cot_prompt": "cot_tokens"}


def carried_on(stored: Settings, asked: Settings, folder: Path) -> Settings:
    """The settings of both runs together. Refuses any that would have changed a stored record."""

    def refuse(name: str, old: object, new: object) -> InputError:
        return InputError(
            f"{folder} holds a run with {name} {quote(old)}, not {quote(new)}. "
            "It is left as it is; choose another folder."
        )

    joined = {}
    for name, new in asked.items():
        old: Any = stored.get(name)
        if old == new or name == "model":  # the same weights may be mounted at another path
            joined[name] = old
        elif name == "revision" and None in (old, new):  # a folder has none
            joined[name] = old or new
        elif name == "methods":
            joined[name] = list(dict.fromkeys(old + new))
        elif name == "lengths":
            joined[name] = sorted({*old, *new})
        elif name == "samples":
            joined[name] = max(old, new)
        elif name in _PROMPTS and not (stored[_PROMPTS[name]] and asked[_PROMPTS[name]]):
            joined[name] = old if stored[_PROMPTS[name]] else new
        elif name in _PROMPTS.values():
            for length in old.keys() & new.keys():
                if old[length] != new[length]:
                    raise refuse(name, old[length], new[length])
            joined[name] = old | new
        elif name in ("revision", "fingerprint"):
            raise refuse(f"the model {stored['model']}, of {name}", old, new)
        elif name == "config":
            field = next(field for field in old | new if old.get(field) != new.get(field))
            raise refuse(f"the model's {field}", old.get(field), new.get(field))
        else:
            raise refuse(name, old, new)
    return joined
