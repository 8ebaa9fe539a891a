"""Checks on options that need no JAX, so that a command refuses a bad one at once."""

import math
import re
from numbers import Real

from jaxloop.errors import InputError, quote, require_integer

DTYPES = ("float32", "bfloat16")
LAYOUTS = ("stacked", "separate")


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"The {name} must be {' or '.join(choices)}, not {quote(value)}.")
    return value


def check_quantize(quantize: str | None) -> str | None:
    return None if quantize is None else require_choice("quantisation", quantize, ("int8", "int4"))


def check_sampling(temperature: float | None, top_k: int | None, top_p: float | None) -> None:
    if temperature is not None and not (
        isinstance(temperature, Real) and 0 <= temperature < math.inf
    ):
        raise InputError(f"temperature must be 0 or more, not {quote(temperature)}.")
    if top_k is not None:
        require_integer("top_k", top_k)
    if top_p is not None and not (isinstance(top_p, Real) and 0 < top_p <= 1):
        raise InputError(f"top_p must be above 0 and at most 1, not {quote(top_p)}.")


def parse_mesh(text: str) -> tuple[int, int]:
    """The sizes of `data` and `model` in text such as `data=2,model=4`. One left out is 1."""
    sizes: dict[str, int] = {}
    for part in str(text).lower().split(","):
        match = re.fullmatch(r"\s*(data|model)\s*=\s*([1-9][0-9]{0,5})\s*", part)
        if match is None or match[1] in sizes:
            raise InputError(f"Bad mesh {quote(text)}: write it as in data=2,model=4.")
        sizes[match[1]] = int(match[2])
    return sizes.get("data", 1), sizes.get("model", 1)
