"""How much of the machine a source may use."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import pathlib
import sys

from tfinputs.errors import check_int

_MOST_WORKERS = 4096


@dataclasses.dataclass(frozen=True, kw_only=True)
class Resources:
    """Limits for one source. They change speed, never the batches.

    Attributes:
        memory: Bytes of decoded rows that may be kept in memory. 0 keeps none. Sources of one
            training pipeline with equal `Resources` share them.
        disk: Bytes that one decoded or unpacked copy may take in the cache folder.
        threads: Threads that read and decode. None: one for each core this process may use,
            within its container's quota.
        processes: Worker processes for the Python code of `map` and `Indexable`. 0: none.
        requests: Requests to an object store in flight, among all sources with equal
            `Resources`. None: from 32 to 256, as its latency calls for.
        cache_dir: Where indexes and decoded copies go. None: `tfinputs` in `$XDG_CACHE_HOME`.
    """

    memory: int = 512 * 2**20
    disk: int = 32 * 2**30
    threads: int | None = None
    processes: int = 0
    requests: int | None = None
    cache_dir: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        check_int("Resources.memory", self.memory, least=0)
        check_int("Resources.disk", self.disk, least=0)
        for name in ("threads", "requests"):
            if getattr(self, name) is not None:
                check_int(f"Resources.{name}", getattr(self, name), most=_MOST_WORKERS)
        check_int("Resources.processes", self.processes, least=0, most=_MOST_WORKERS)


def thread_count(resources: Resources) -> int:
    return resources.threads or _cores()


def _cores() -> int:
    """Returns the cores that this process may use, by its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, cpu_quota() or cores)


@functools.cache
def cpu_quota(cgroup: pathlib.Path = pathlib.Path("/sys/fs/cgroup")) -> int | None:
    """Returns a container's limit in whole cores, from cgroups of version 2 or 1, if it has one."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # No limit is written as "max", or as -1.
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            return -(-quota // period) if quota > 0 else None
    return None
