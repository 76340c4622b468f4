"""Calls into users' Python code, which may fail, be unsafe on threads, or be random."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tfinputs._process import PerProcess
from tfinputs.resources import Resources
from tfinputs.sources import inference
from tfinputs.spec import Arrays, Feature, Spec

T = TypeVar("T")
Features = Mapping[str, Feature] | Sequence[str] | None

# One lock serves all sources, because the state that their functions share may be a file that two
# of them read, or the globals of a C library such as netCDF.
_lock: PerProcess[threading.RLock] = PerProcess()


def one_at_a_time(resources: Resources, *, always: bool = False) -> Any:
    """Returns the lock to hold while calling users' code, unless they have asked for threads."""
    if (resources.threads or 1) > 1 and not always:
        return contextlib.nullcontext()
    return _lock.get(threading.RLock)


@dataclasses.dataclass(frozen=True)
class Results:
    """Makes dense batches of what users' code returns. Messages name a `noun` of `owner`."""

    noun: str
    owner: str
    features: Features

    def where(self, index: int) -> str:
        return f"{self.noun} {index} of {self.owner}"

    def flat(self, index: int, result: Any) -> Arrays:
        where = functools.partial(self.where, index)
        return inference.flattened(result, where, list(self.features or ()))

    def spec(self, samples: Iterable[Arrays]) -> Spec:
        if isinstance(self.features, Mapping):
            return inference.declared(self.features, self.owner)
        return inference.infer(samples, self.owner)

    def dense(self, spec: Spec, indices: Any, results: Sequence[Arrays]) -> Arrays:
        inferred = not isinstance(self.features, Mapping)
        return inference.dense(spec, results, lambda i: self.where(indices[i]), inferred=inferred)


def alike(first: Arrays, second: Arrays) -> bool:
    """Returns whether two results are equal, but for the last bits of floats."""

    def equal(a: np.ndarray, b: np.ndarray) -> bool:
        if a.shape == b.shape and a.dtype.kind == b.dtype.kind == "f":
            return np.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True)
        return a.shape == b.shape and bool(np.all((a == b) | (a != a)))

    return first.keys() == second.keys() and all(equal(first[n], second[n]) for n in first)


class GlobalDraws:
    """Calls a function, and notes whether it draws from a global generator.

    Another thread may draw at any time, so only a function that moves the generators in every
    call counts. Watching ends with the first call that leaves them alone.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.in_every_call: bool | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self.in_every_call is False:
            return self._function(*arguments)
        before = _generator_states()
        result = self._function(*arguments)
        self.in_every_call = _generator_states() != before
        return result


def _generator_states() -> Any:
    numpy_state: Any = np.random.get_state()
    torch_state = [each.get_state().numpy().tobytes() for each in _torch_generator()]
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], torch_state


def _torch_generator() -> list[Any]:
    """Returns PyTorch's global generator, if the program has imported PyTorch."""
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    return [] if generator is None else [generator]


def seeded(function: Callable[[int], T], values: Iterable[int], seeds: Iterable[int]) -> list[T]:
    """Returns `function` of each value, with the global generators seeded anew for each call.

    Afterwards they go on where they were, so the rest of the program draws as it would have.
    """
    with _lock.get(threading.RLock):
        restores = [
            functools.partial(random.setstate, random.getstate()),
            functools.partial(np.random.set_state, np.random.get_state()),
            *(functools.partial(each.set_state, each.get_state()) for each in _torch_generator()),
        ]
        try:
            results = []
            for value, seed in zip(values, seeds, strict=True):
                # All three are Mersenne twisters, which would draw alike from one seed.
                random.seed(seed)
                np.random.seed([seed % 2**32, seed >> 32, 1])
                for generator in _torch_generator():
                    generator.manual_seed(seed)
                results.append(function(value))
            return results
        finally:
            for restore in restores:
                restore()
