"""The error that a user's mistake raises."""

from numbers import Integral


class InputError(ValueError):
    """A mistake in the user's input. The message gives the cause and the remedy."""


def quote(value: object, limit: int = 120) -> str:
    """`value` as it should stand in a message: its repr, with the middle of a long one cut."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-limit // 2 :]}"


def require_integer(name: str, value: object, least: int = 1, most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {quote(value)}.")
    if most is not None and int(value) > most:
        raise InputError(f"{name} is {quote(value)}, over the limit of {most:,}.")
