"""The budget of a tuning, which its loop and its control each get."""

import math
from typing import NamedTuple

from jaxloop.errors import InputError, quote, require_integer


class Recipe(NamedTuple):
    updates: int = 100
    items: int = 8  # in an update
    learning_rate: float = 0.03  # Adam's, at the start of a cosine decay

    def checked(self) -> "Recipe":
        if not 0 < self.learning_rate < math.inf:
            raise InputError(f"The learning rate must be above 0, not {quote(self.learning_rate)}.")
        updates = require_integer("updates", self.updates, most=1_000_000)
        return Recipe(updates, require_integer("items", self.items), float(self.learning_rate))
