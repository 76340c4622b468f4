"""What identifies a user's function, so that a cache of its results is never read for another.

That is its code, and all that the code can reach: defaults, closures, globals, the functions and
classes of the user's own modules, and each object's state as pickle sees it. Installed libraries
count by name and version, and text that is the path of a file by that file's size and time.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import hashlib
import importlib.util
import io
import marshal
import os
import sys
import sysconfig
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

_MANY = 1000  # A container of more items is data, such as a vocabulary, and is hashed at once.
_LIBRARIES = (sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)) + os.sep)
# These cannot be pickled, but hold nothing that a result could depend on.
_STATELESS = (
    *(type(threading.Lock()), type(threading.RLock()), threading.local, weakref.ref),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)


class Identity(NamedTuple):
    """A digest that is equal in every process, and the type of an object that it cannot cover."""

    digest: str
    opaque: str | None


def of(function: Any) -> Identity:
    digest, opaque = hashlib.sha256(), None
    seen: dict[int, tuple[int, Any]] = {}  # It holds each object, so that no id is used again.
    waiting = [function]
    while waiting:
        value = waiting.pop()
        if type(value) in (bytes, memoryview):
            digest.update(b"%d:" % len(value))
            digest.update(value)
        elif value is None or type(value) in (bool, int, float, complex, str):
            digest.update(f"{value!a},{_file(value)}".encode())
        elif id(value) in seen:
            digest.update(b"#%d" % seen[id(value)][0])
        else:
            seen[id(value)] = len(seen), value
            try:
                parts = list(_parts(value))
            except Exception:  # Whatever an object raises when it refuses to be pickled.
                parts, opaque = [], opaque or type(value).__qualname__
            digest.update(f"{type(value).__qualname__}({len(parts)})".encode())
            waiting += parts
    return Identity(digest.hexdigest(), opaque)


def _file(value: Any) -> tuple[int, int] | None:
    if isinstance(value, str) and ("." in value or os.sep in value) and os.path.isfile(value):
        return os.path.getsize(value), os.stat(value).st_mtime_ns
    return None


def _is_installed(path: str | None) -> bool:
    return not path or path.startswith(_LIBRARIES) or "-packages" + os.sep in path


def _library(module: Any) -> str | None:
    """Returns the name and version of a module, given by its name, unless it is the user's own."""
    loaded = sys.modules.get(module)
    if module == "__main__" or not loaded or not _is_installed(vars(loaded).get("__file__")):
        return None
    return f"{module} {vars(sys.modules.get(module.split('.')[0], loaded)).get('__version__')}"


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields `code`, and that of its comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _reached(function: types.FunctionType, cells: list[Any]) -> Iterator[Any]:
    """Yields the globals that a function names, and what it may use of the user's modules."""
    steps = [step for code in _codes(function.__code__) for step in dis.get_instructions(code)]
    scope = function.__globals__
    values = [scope.get(step.argval) for step in steps if step.opname == "LOAD_GLOBAL"]
    names = [name for code in _codes(function.__code__) for name in code.co_names]
    visited = []
    values += cells
    for value in values:  # The list grows, as a module may lead to others.
        yield value
        is_own = isinstance(value, types.ModuleType) and not _library(value.__name__)
        if is_own and value not in visited:
            visited.append(value)
            values += map(vars(value).get, names)
    for step in steps:
        if step.opname == "IMPORT_NAME":  # It may not have been imported yet, so its file counts.
            with contextlib.suppress(ImportError, ValueError, AttributeError):
                yield importlib.util.find_spec(step.argval).origin  # type: ignore[union-attr]


def _parts(value: Any) -> Iterable[Any]:
    """Returns the values that determine an object."""
    if isinstance(value, types.FunctionType):
        cells = []
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # A variable that is assigned later is empty.
                cells.append(cell.cell_contents)
        library = _library(value.__globals__.get("__name__"))
        code = [library, value.__qualname__, *cells] if library else _reached(value, cells)
        own = None if library else value.__code__
        return own, value.__defaults__, value.__kwdefaults__, vars(value), *code
    if isinstance(value, types.CodeType):
        return value.co_code, *value.co_names, *value.co_consts
    if isinstance(value, types.ModuleType):
        return [_library(value.__name__) or value.__name__]
    if isinstance(value, type):
        if library := _library(value.__module__):
            return library, value.__qualname__
        # Python adds to a class as it is used, under names that start with an underscore.
        members = vars(value).items()
        used = {n: m for n, m in members if callable(m) or not n.startswith(("__", "_abc_"))}
        return value.__qualname__, *value.__bases__, used
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, (staticmethod, classmethod)):
        return [value.__func__]
    if isinstance(value, (property, functools.cached_property)):
        return [getattr(value, "fget", None) or value.func]  # type: ignore[union-attr]
    if isinstance(value, _STATELESS):
        return ()
    if isinstance(value, (io.TextIOWrapper, io.BufferedReader, io.FileIO)):
        return [value.name if value.readable() else None]
    if isinstance(value, np.memmap):
        return value.filename, value.offset, value.shape, value.dtype.str
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return str(value.dtype), *value.shape, np.ravel(value).view(np.uint8).data
    if isinstance(value, (set, frozenset)):  # Their order differs from process to process.
        return sorted(item if type(item) is str else of(item).digest for item in value)
    if type(value) in (list, tuple, dict, types.MappingProxyType):
        items = value if isinstance(value, (list, tuple)) else [*value, *value.values()]
        if len(items) > _MANY and set(map(type, items)) <= {int, float, str, bytes}:
            return [marshal.dumps(items, 2)]  # Later versions tell equal objects apart.
        return items
    if isinstance(value, os.PathLike):
        return [os.fspath(value)]
    if isinstance(reduced := value.__reduce_ex__(4), str):  # It is pickled by its name.
        wrapped = getattr(value, "__wrapped__", None)  # As of `functools.cache`.
        return reduced, _library(getattr(value, "__module__", None)), wrapped
    return [type(value), *(list(p) if isinstance(p, Iterator) else p for p in reduced)]
