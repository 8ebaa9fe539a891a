"""How much memory a device has and how much is free, under any cgroups and rlimits of a job."""

import ctypes
import logging
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from jaxloop.devices import backend, gpu_share

logger = logging.getLogger(__name__)

UNKNOWN = 2**60  # the memory of an accelerator that reports none, which refuses nothing
_PROCESS = Path("/proc/self")
_RESERVE = 2**30 + 2**26 * min(32, os.cpu_count() or 1)  # glibc maps 64 MiB for a busy thread


class Cap(NamedTuple):
    """One limit, and how much of it is left, in bytes."""

    limit: int
    free: int

    @classmethod
    def of(cls, limit: int, used: int) -> "Cap":
        """A hard limit, of which up to half of what is left is kept for the process itself.

        It has yet to compile programs and start threads, and crashes if it has no room for them.
        """
        left = max(0, limit - used)
        return cls(limit, left - min(left // 2, _RESERVE))


def memory_caps() -> list[Cap]:
    """Every cap that applies to this process, of which the first is the machine's own memory."""
    machine = psutil.virtual_memory()
    caps = [Cap(machine.total, machine.available)]
    if psutil.LINUX:
        caps += _rlimits()
        for folder in _cgroup_folders():
            with suppress(OSError):  # the group does not control memory, or is hidden from us
                caps += _cgroup_caps(folder)
    return caps


def _rlimits() -> Iterator[Cap]:
    """`ulimit -v` and `ulimit -d`, which count what is mapped, whether or not it is touched."""
    process = psutil.Process()
    mapped = process.memory_info()
    for kind, used in ((psutil.RLIMIT_AS, mapped.vms), (psutil.RLIMIT_DATA, mapped.data)):
        limit, _ = process.rlimit(kind)
        if limit != psutil.RLIM_INFINITY:
            yield Cap.of(limit, used)


def _cgroup_folders() -> Iterator[Path]:
    """The folders of this process's memory cgroup and of those above it, in either version."""
    try:
        groups, mounts = ((_PROCESS / name).read_text() for name in ("cgroup", "mountinfo"))
    except OSError:
        return
    own = {}  # by the type of file system
    for line in groups.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            own["cgroup2"] = Path(path)
        elif "memory" in controllers.split(","):
            own["cgroup"] = Path(path)
    for line in mounts.splitlines():
        place, _, source = line.partition(" - ")
        root, mount_point = place.split()[3:5]
        kind, *_, options = source.split()
        if kind in own and (kind == "cgroup2" or "memory" in options.split(",")):
            # A container's mount shows only the groups from `root` down.
            below = own[kind].relative_to(root) if own[kind].is_relative_to(root) else Path()
            yield from (mount_point / group for group in (below, *below.parents))


def _cgroup_caps(folder: Path) -> list[Cap]:
    """A group's caps. Files that it has cached count as free, since the kernel drops them first."""
    stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    if "hierarchical_memory_limit" in stats:  # version 1
        limits = [stats["hierarchical_memory_limit"]]
        usage, cached = "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    else:  # above memory.high a process is not killed, but all but stopped
        limits = [(folder / name).read_text().strip() for name in ("memory.max", "memory.high")]
        usage, cached = "memory.current", ("active_file", "inactive_file")
    used = int((folder / usage).read_text()) - sum(int(stats.get(name, 0)) for name in cached)
    return [Cap.of(int(limit), used) for limit in limits if limit != "max"]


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
    if backend.hardware().shares_host_memory and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def memory_remedy() -> str:
    """The last sentence of a refusal for memory."""
    if backend.hardware().platform == "gpu":
        return f" {gpu_share.REMEDY}"
    if backend.hardware().shares_host_memory and (limit := host_memory()) < memory_caps()[0].limit:
        return f" A container's limit or a ulimit holds this process to {limit / 1e9:.1f} GB."
    return ""


def warn_if_plan_unreliable(dtype: np.dtype) -> None:
    """Say so if the memory plan cannot be trusted on the attached device."""
    if jax.local_devices()[0].platform != "cpu" and device_memory() is None:
        logger.warning(
            "The device reports no memory figures, as under XLA_PYTHON_CLIENT_ALLOCATOR=platform, "
            "so nothing is checked to fit. If it runs out, give a smaller --batch-size."
        )
    if dtype == jnp.bfloat16 and backend.hardware().is_before_ampere:
        logger.warning(
            "This GPU is older than Ampere, so it widens bfloat16 to float32 as it computes. The "
            "memory plan allows for that only roughly. If it runs out, give a smaller --batch-size."
        )
