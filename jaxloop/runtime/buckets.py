"""The few sizes that arrays come in, so that few programs compile."""

from jaxloop.runtime import backend

_FIRST_ROOM = 128  # new tokens that a cache has room for before it first grows


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def bucket_tokens(length: int) -> int:
    """`length` rounded up to a multiple of 8, or by at most an eighth if that is more."""
    return round_up(length, max(8, 1 << length.bit_length() >> 4))


def bucket_rows(rows: int) -> int:
    """1, 2, 4, 6, 8, 12, 16, 20 and so on. They are close, as padding costs as a real row does."""
    return rows if rows < 2 else round_up(rows, 2 if rows < 8 else 4)


def rows_a_device(prompts: int, batch_size: int, data: int) -> int:
    """The rows that each of `data` devices holds for a batch: bucketed, but within `batch_size`."""
    return min(bucket_rows(-(-prompts // data)), -(-batch_size // data))


def prefill_rows(rows: int, width: int) -> int:
    """How many of a device's `rows` one prefill reads: the size that pads the last group least."""
    most = max(1, backend.prefill_tokens() // width)
    return rows if rows <= most else min(range(most, most // 2, -1), key=lambda n: -rows % n)


def cache_capacity(width: int, budget: int, chosen: int) -> int:
    """The size of a KV cache for prompts of `width`, once `chosen` tokens of `budget` are chosen.

    It starts small and grows only when a reply fills it, so a token costs the same under any
    budget. It grows to powers of two, which prompts of all widths share.
    """
    capacity = bucket_tokens(width + _FIRST_ROOM)
    if capacity < width + chosen:
        capacity = 1 << (max(width + chosen, capacity * 5 // 4) - 1).bit_length()
    return min(capacity, bucket_tokens(width + round_up(budget, 16)))


def cache_capacities(width: int, budget: int) -> list[int]:
    """Each capacity in turn, for a reply that spends its budget."""
    capacities, chosen = [], 1
    while chosen < budget:
        capacities.append(cache_capacity(width, budget, chosen))
        chosen = capacities[-1] - width + 1
    return capacities
