"""Amounts as people read them."""


def with_prefix(amount: float, unit: str) -> str:
    """As in `1.5 GB`, in powers of 1,000."""
    power = min((len(str(int(amount))) - 1) // 3, 6)
    return f"{amount / 1000**power:.1f} {['', *'kMGTPE'][power]}{unit}"
