"""`python -m benchmarks.dispatch`: the host's time to dispatch one token on an accelerator."""

import time
from dataclasses import replace
from statistics import median
from typing import Annotated, Any

import jax
from flax import nnx
from typer import Option

from benchmarks.shapes import shape_named
from jaxloop import Model, Stopwatch, generate
from jaxloop.commands.app import run_alone
from jaxloop.devices import backend
from jaxloop.schedule.stack import DEFAULT_LOOP

_TINY = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "vocab_size": 256}


class TokenClock(Stopwatch):
    """Times each token, from the call of its first program to the return from its last."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []
        self._started = 0.0

    def run(self, function: Any, *arguments: Any, **static: Any) -> Any:
        if function.__name__ == "start":
            self._started = time.perf_counter()
        result = super().run(function, *arguments, **static)
        if function.__name__ == "advance":
            self.seconds.append(time.perf_counter() - self._started)
        return result


def command(
    shape: Annotated[str, Option(metavar="SIZE", help="A Qwen2.5 shape.")] = "7B",
    loop: Annotated[str, Option(metavar="SCHEDULE", help="The schedule.")] = DEFAULT_LOOP,
) -> None:
    """Decode one row with a GPU's stages, at a model's depth and a tiny width.

    The device then takes next to no time, and what is left is the host's.
    """
    config = replace(shape_named(shape), **_TINY)  # type: ignore[arg-type]
    model, clock = Model(config, rngs=nnx.Rngs(0)), TokenClock()
    stacked = model.layers
    layers = range(config.num_layers)
    model.layers = nnx.List(jax.tree.map(lambda x, i=i: x[i], stacked) for i in layers)
    with backend.assuming("gpu"):
        generate(
            model, [[1]], schedule=loop, max_new_tokens=256, stop_ids=(), draft=0, stopwatch=clock
        )
    print(f"{1e3 * median(clock.seconds):.2f} ms a token, as the median of {len(clock.seconds)}")


if __name__ == "__main__":
    run_alone(command, "python -m benchmarks.dispatch", "")
