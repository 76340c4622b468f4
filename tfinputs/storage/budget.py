"""The account of `Resources.memory`. Whatever keeps rows in memory takes its bytes from one."""

from __future__ import annotations

import threading


class Budget:
    """The bytes that are still free. Safe to share among threads."""

    def __init__(self, size: int) -> None:
        self.left = size
        self._lock = threading.RLock()  # Reentrant, since a finalizer may give bytes back.

    def take(self, size: int) -> bool:
        """Takes `size` bytes if that many are left, and returns whether it did."""
        with self._lock:
            fits = size <= self.left
            self.left -= size * fits
            return fits

    def charge(self, size: int) -> None:
        """Takes bytes that are needed whether or not they fit. A negative size gives some back."""
        with self._lock:
            self.left -= size
