"""Amounts as people read them."""


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def with_prefix(amount: float, unit: str) -> str:
    """The amount with an SI prefix, in powers of 1,000, as in `1.5 GB`."""
    prefixes = ("", "k", "M", "G", "T", "P", "E")
    digits = len(str(int(amount)))
    power = min((digits - 1) // 3, len(prefixes) - 1)
    return f"{amount / 1000**power:.1f} {prefixes[power]}{unit}"
