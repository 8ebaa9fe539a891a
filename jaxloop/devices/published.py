"""Accelerators as their makers' data sheets give them, for planning with none attached."""

from typing import NamedTuple

from jaxloop.devices.gpu_share import gpu_share
from jaxloop.utils.options import require_choice


class Rates(NamedTuple):
    """How fast one device reads its memory and multiplies matrices."""

    bytes_a_second: float
    flops: float


class DataSheet(NamedTuple):
    platform: str
    gigabytes: float
    rates: Rates  # for dense matrices in bfloat16


# The GPUs are the SXM boards. Where two figures for a bandwidth are published, this has the higher.
DEVICES = {
    "a100": DataSheet("gpu", 80, Rates(2.039e12, 312e12)),
    "h100": DataSheet("gpu", 80, Rates(3.35e12, 989.5e12)),
    "h200": DataSheet("gpu", 141, Rates(4.8e12, 989.5e12)),
    "b200": DataSheet("gpu", 180, Rates(8e12, 2250e12)),
    "v5e": DataSheet("tpu", 16, Rates(0.859e12, 197e12)),
    "v6e": DataSheet("tpu", 32, Rates(1.64e12, 918e12)),
}


def published(name: str) -> DataSheet:
    return DEVICES[require_choice("device", str(name).lower(), tuple(DEVICES))]


def usable_bytes(platform: str, gigabytes: float) -> int:
    """What JAX may use, under a command, of a device with so much memory."""
    memory = gigabytes * 1e9
    return round(memory * (gpu_share(memory) if platform == "gpu" else 1))
