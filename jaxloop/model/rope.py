"""How fast each pair of a head's channels turns with the position. Plain Python."""

import math
from dataclasses import dataclass
from typing import Literal

from jaxloop.errors import InputError, require_fields


@dataclass(frozen=True)
class RopeScaling:
    """Pairs are slowed by `factor`: all of them if it is linear, and else only the slow ones."""

    kind: Literal["linear", "llama3", "yarn"]
    factor: float
    original_context: int
    slow: float = 1.0  # a pair with fewer turns in the original context is slowed in full
    fast: float = 32.0  # and one with more is left alone
    size: float = 1.0  # of the rotated queries and keys
    whole_pairs: bool = True  # whether YaRN's ramp begins and ends on a pair

    def __post_init__(self) -> None:
        require_fields(self)
        if self.kind == "llama3" and self.slow >= self.fast:
            raise InputError("RoPE's high_freq_factor must be above its low_freq_factor.")

    def slowed(self, pair: int, pairs: int, theta: float) -> float:
        """From 0 for a pair that is left alone, to 1."""
        most = self.original_context / math.tau  # the turns of pair 0
        if self.kind == "linear":
            return 1
        if self.kind == "llama3":  # a ramp over the turns
            share = (self.fast - most / theta ** (pair / pairs)) / (self.fast - self.slow)
        else:  # a ramp over the pairs
            start, end = (pairs * math.log(most / turns, theta) for turns in (self.fast, self.slow))
            if self.whole_pairs:
                start, end = math.floor(start), math.ceil(end)
            start, end = max(start, 0), min(end, 2 * pairs - 1)
            share = (pair - start) / (end - start or 1e-3)
        return float(min(1, max(0, share)))


def frequencies(
    head_dim: int, theta: float, scaling: RopeScaling | None
) -> tuple[list[float], float]:
    """Radians a position for each pair, and the size of the rotation."""
    pairs = head_dim // 2
    plain = [theta ** (-pair / pairs) for pair in range(pairs)]
    if scaling is None:
        return plain, 1.0
    shares = (scaling.slowed(pair, pairs, theta) for pair in range(pairs))
    scaled = zip(plain, shares, strict=True)
    return [speed * (1 - share + share / scaling.factor) for speed, share in scaled], scaling.size
