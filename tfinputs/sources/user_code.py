"""Calls into users' Python code, which may fail, be unsafe on threads, or be random."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
import threading
import types
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs._process import PerProcess
from tfinputs.resources import Resources
from tfinputs.sources import inference
from tfinputs.spec import Arrays, Feature, Spec

Features = Mapping[str, Feature] | Sequence[str] | None

# One lock serves all sources, because the state that their functions share may be a file that two
# of them read, or the globals of a C library such as netCDF.
_lock: PerProcess[threading.RLock] = PerProcess()

_DEPTH = 4  # How far `description` follows references.
_ITEMS = 100  # It leaves out the items of a larger container, such as a vocabulary.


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


class GlobalDraws:
    """Calls a function, and notes whether it draws from `random` or `numpy.random`.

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
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


def _names(code: types.CodeType) -> list[str]:
    """Returns the global names that `code` may use, also in its comprehensions and lambdas."""
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def description(value: Any, depth: int = _DEPTH) -> Any:
    """Returns JSON for a function's code and the plain values it uses, equal in every process."""
    if value is None or isinstance(value, (bool, int, float, str, bytes, np.generic)):
        return repr(value)
    if isinstance(value, (types.BuiltinFunctionType, np.ufunc)):
        return value.__name__
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(value.flat[:_ITEMS].tobytes()), value.shape
    if not depth or isinstance(value, (type, types.ModuleType)):
        return type(value).__name__
    parts: Any
    if isinstance(value, types.FunctionType):
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__]
        parts += [value.__globals__.get(name) for name in _names(value.__code__)]
        with contextlib.suppress(ValueError):  # A variable that is assigned later has no value yet.
            parts += [cell.cell_contents for cell in value.__closure__ or ()]
    elif isinstance(value, types.CodeType):
        parts = value.co_code, value.co_names, *value.co_consts
    elif isinstance(value, types.MethodType):
        parts = value.__func__, value.__self__
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, (dict, list, tuple, set, frozenset)):
        if isinstance(value, (set, frozenset)) or len(value) > _ITEMS:
            return len(value)
        parts = [*value, *value.values()] if isinstance(value, dict) else value
    else:
        parts = type(value).__call__ if callable(value) else None, getattr(value, "__dict__", None)
    return [type(value).__name__, *(description(part, depth - 1) for part in parts)]
