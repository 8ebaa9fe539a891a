"""`python -m benchmarks.host_memory`: the host's peak memory in converting and in loading."""

import gc
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import psutil
from typer import Argument

import jaxloop
from jaxloop.commands import flags
from jaxloop.commands.app import run_alone


def command(
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="Hugging Face folders.")],
    dtype: flags.Dtype = None,
    quantize: flags.Quantize = None,
    layout: flags.Layout = None,
) -> None:
    """Convert each source, then load it and its conversion, and print each peak resident memory.

    A CPU's devices are the host's memory, so there the loaded weights are taken off.
    """
    from convert.to_orbax import to_orbax

    load = partial(jaxloop.load, dtype=dtype, quantize=quantize, layout=layout)
    with tempfile.TemporaryDirectory() as scratch:
        folders = {source: Path(scratch, str(index)) for index, source in enumerate(sources)}
        # Conversions come first, as an allocator keeps some of what a loaded model has freed.
        converting = [_peak(partial(to_orbax, *pair)) for pair in folders.items()]
        for peak, (source, folder) in zip(converting, folders.items(), strict=True):
            direct, converted = _peak(partial(load, source)), _peak(partial(load, folder))
            print(f"{source}: convert {peak} MB, load {direct} MB, load converted {converted} MB")


def _peak(work: Callable[[], Any]) -> int:
    import jax

    gc.collect()
    process, done, peak = psutil.Process(), threading.Event(), 0

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.002):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    shards = [shard for array in jax.tree.leaves(work()) for shard in array.addressable_shards]
    done.set()
    weights = sum(shard.data.nbytes for shard in shards if shard.device.platform == "cpu")
    return round((peak - weights) / 1e6)


if __name__ == "__main__":
    run_alone(command, "python -m benchmarks.host_memory", "")
