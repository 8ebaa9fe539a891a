"""How much memory a device has, and how much of it is free."""

import ctypes
import logging
import platform

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop.devices import backend, gpu_share
from jaxloop.devices.caps import memory_caps

logger = logging.getLogger(__name__)

UNKNOWN = 2**60  # the memory of an accelerator that reports none, which refuses nothing


def device_memory() -> int | None:
    """What JAX may allocate on an accelerator, if it says. A CPU reports nothing."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or None


def host_memory() -> int:
    """The most that this process may hold: the machine's memory, or any cap that is lower."""
    return min(cap.limit for cap in memory_caps())


def free_memory(device: jax.Device, sharers: int) -> int:
    """A device's free bytes. CPU devices, `sharers` of them, divide the host's memory."""
    stats = device.memory_stats() or {}
    if stats.get("bytes_limit"):
        return int(stats["bytes_limit"] - stats["bytes_in_use"])
    if device.platform != "cpu":
        return UNKNOWN
    return min(cap.free for cap in memory_caps()) // sharers


def release_freed_memory() -> None:
    """Give the system what glibc has kept of freed arrays, such as a finished job's KV cache.

    It keeps them for the thread that made them, which seldom makes the next job's.
    """
    if backend.on_cpu() and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def memory_remedy() -> str:
    """The last sentence of a refusal for memory."""
    if backend.platform() == "gpu":
        return f" {gpu_share.REMEDY}"
    if backend.on_cpu() and (limit := host_memory()) < memory_caps()[0].limit:
        return f" A container's limit or a ulimit holds this process to {limit / 1e9:.1f} GB."
    return ""


def warn_if_plan_unreliable(dtype: np.dtype) -> None:
    """Say so if the memory plan cannot be trusted on the attached device."""
    if jax.local_devices()[0].platform != "cpu" and device_memory() is None:
        logger.warning(
            "The device reports no memory figures, as under XLA_PYTHON_CLIENT_ALLOCATOR=platform, "
            "so nothing is checked to fit. If it runs out, give a smaller --batch-size."
        )
    if dtype == jnp.bfloat16 and backend.is_before_ampere():
        logger.warning(
            "This GPU is older than Ampere, so it widens bfloat16 to float32 as it computes. The "
            "memory plan allows for that only roughly. If it runs out, give a smaller --batch-size."
        )
