"""A new update rule: momentum between the passes of a loop, beside the built-in damping."""

import jax

import jaxloop
from eval import evaluate


def momentum(
    x: jax.Array, gx: jax.Array, velocity: jax.Array, k: jax.Array
) -> tuple[jax.Array, jax.Array]:
    velocity = 0.5 * velocity + (gx - x)
    return x + velocity / 4, velocity


model = jaxloop.load("HuggingFaceTB/SmolLM2-135M-Instruct")
loop = jaxloop.Schedule.parse("block:13:17x3", model.config.num_layers).with_update(momentum)
print(jaxloop.generate(model, "The capital of France is", schedule=loop, max_new_tokens=8))

loops = [loop, "block:13:17x3@step=1/3"]
report = evaluate(model, "addition", lengths=[1], samples=24, methods="baseline,loop", loops=loops)
print(*report.verdict, report.page, sep="\n")
