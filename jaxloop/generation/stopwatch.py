"""Runs jitted functions, and keeps the time to compile them apart from the time they run."""

from collections import defaultdict
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import jax


@dataclass
class Stopwatch:
    compile_seconds: float = 0.0
    run_seconds: float = 0.0
    by_program: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def lap(self) -> tuple[float, float]:
        """The seconds spent compiling and running, after which both start again from 0."""
        seconds = self.compile_seconds, self.run_seconds
        self.compile_seconds = self.run_seconds = 0.0
        return seconds

    def run(self, function: Any, *arguments: Any, **static: Any) -> Any:
        started = perf_counter()
        program = function.lower(*arguments, **static).compile()  # JAX caches both stages
        compiled = perf_counter()
        result = jax.block_until_ready(program(*arguments))
        self.compile_seconds += compiled - started
        seconds = perf_counter() - compiled
        self.run_seconds += seconds
        self.by_program[function.__name__] += seconds
        return result
