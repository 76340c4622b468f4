"""The running account of a job's input: how long the model waited, and where the time went."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator, Mapping

READ, DECODE = "read", "decode"

_thread = threading.local()


@dataclasses.dataclass(frozen=True)
class Account:
    """What an input has cost so far. Printing it gives a table.

    Attributes:
        waited: The share of the time since the first batch that was spent waiting for the next.
        seconds: The time in each stage, summed over the threads that run it.
    """

    waited: float
    seconds: Mapping[str, float]

    @property
    def slowest(self) -> str | None:
        """The stage that has taken the most time."""
        return max(self.seconds, key=self.seconds.__getitem__, default=None)

    def __str__(self) -> str:
        total, width = sum(self.seconds.values()) or 1, max(map(len, self.seconds), default=0)
        stages = (f"  {n:{width}}  {s:8.2f} s  {s / total:4.0%}" for n, s in self.seconds.items())
        return "\n".join([f"Waited for input {self.waited:.0%} of the time.", *stages])


class Timers:
    """The seconds that threads have spent in the stages that run in Python."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.lock = threading.Lock()


@contextlib.contextmanager
def charged(stage: str, timers: Timers | None = None) -> Iterator[None]:
    """Charges the block's time to `stage`, and not to the stage that this thread was in.

    Without `timers` they are those of that outer stage, if there is one.
    """
    outer = getattr(_thread, "current", None)
    if (timers := timers or (outer and outer[0])) is None:
        yield
        return
    _thread.current, start = (timers, stage), time.perf_counter()
    try:
        yield
    finally:
        _thread.current, seconds = outer, time.perf_counter() - start
        with timers.lock:
            timers.seconds[stage] += seconds
            if outer is not None and outer[0] is timers:
                timers.seconds[outer[1]] -= seconds
