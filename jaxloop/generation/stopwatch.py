"""Runs jitted functions, and keeps the time to compile them apart from the time they run."""

from dataclasses import dataclass
from time import perf_counter
from typing import Any

import jax


@dataclass
class Stopwatch:
    compile_seconds: float = 0.0
    run_seconds: float = 0.0

    def run(self, function: jax.stages.Wrapped, *arguments: Any, **static: Any) -> Any:
        started = perf_counter()
        program = function.lower(*arguments, **static).compile()  # JAX caches both stages
        compiled = perf_counter()
        result = jax.block_until_ready(program(*arguments))
        self.compile_seconds += compiled - started
        self.run_seconds += perf_counter() - compiled
        return result
