"""The least time that the work could take, from the bandwidth and matmul rate of this machine."""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from benchmarks.work import Pass, Settings
from jaxloop.devices.published import Rates
from jaxloop.utils.options import parse_mesh


def jax_rates(settings: Settings) -> Iterator[Rates]:
    import jax

    from jaxloop.model.layers import contract

    def random(*shape: int) -> jax.Array:
        return jax.random.normal(jax.random.key(0), shape, settings.dtype)

    result = "float32" if settings.platform == "cpu" else settings.dtype
    multiply = jax.jit(lambda a, b: contract("mi,oi->mo", a, b, result))
    yield _rates(settings, random, multiply, jax.block_until_ready)


def torch_rates(settings: Settings) -> Iterator[Rates]:
    import torch

    from benchmarks.peer import device_of, wait

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=getattr(torch, settings.dtype), device=device_of(settings))

    yield _rates(settings, random, torch.nn.functional.linear, lambda _: wait(settings))


def _rates(
    settings: Settings,
    random: Callable[..., Any],
    multiply: Callable[[Any, Any], Any],
    wait: Callable[[Any], Any],
) -> Rates:
    """Measure both rates, each as the best of several tries.

    The bandwidth is that of a vector times a matrix far larger than any cache. The FLOPs are those
    of a product of two square matrices.
    """
    rows = 2**17
    side, calls = (2048, 1) if settings.platform == "cpu" else (8192, 10)

    def best(a: Any, b: Any) -> float:
        times = []
        for _ in range(8):
            started = perf_counter()
            wait([multiply(a, b) for _ in range(calls)])
            times.append((perf_counter() - started) / calls)
        return min(times)

    tall, square = random(rows, side), random(side, side)
    return Rates(tall.nbytes / best(random(1, side), tall), 2 * side**3 / best(square, square))


def least_seconds(settings: Settings, rates: Rates, work: Pass) -> float:
    """The least time of a prefill, or of the token in the middle of a reply."""
    from jaxloop.model.cost import Bound, Cost
    from jaxloop.model.parameters import abstract_model  # which starts no back end

    cost = Cost(abstract_model(settings.config, settings.dtype))
    bound = Bound(cost, rates, settings.quantize, *parse_mesh(settings.mesh))
    if work.new_tokens == 1:
        return bound.of_pass(settings.schedule.steps, work.batch, range(work.prompt))
    position = work.prompt + work.new_tokens // 2
    return bound.of_pass(settings.schedule.reply_steps, work.batch, range(position - 1, position))
