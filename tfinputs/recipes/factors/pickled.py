"""Reads plain data and NumPy arrays from a pickle without unpickling it.

Even an `Unpickler` that admits only NumPy's classes hands the file's arguments to C code that
trusts them. Here the opcodes are followed by hand: nothing that the file names is imported or
called, and an array is built from its checked bytes.
"""

from __future__ import annotations

import dataclasses
import itertools
import pickletools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

_MOST_VALUES = 100_000  # Shared references let a tiny pickle describe an enormous tree.
_MOST_BYTES = 2**26
_DEEPEST = 16

_LITERALS = re.compile(r"BININT[12]?|LONG1?|INT|BINFLOAT|(SHORT_)?BIN(STRING|UNICODE|BYTES)")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_NUMPY = re.compile(r"numpy (ndarray|dtype)|numpy\._?core\.multiarray (_reconstruct|scalar)")


@dataclasses.dataclass
class _Call:
    """A NumPy name, with the arguments and state that the pickle would have given it."""

    name: str
    arguments: Any = None
    state: Any = None


def read_pickle(data: bytes) -> Any:
    """Returns the dicts, sequences, text, numbers and arrays in `data`, or raises ValueError.

    Python 2's strings are read as Latin-1. An array of one object gives that object.
    """
    try:
        return _Builder().value(_follow(data), 0)
    except (TypeError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError(f"it is malformed: {error!r}") from None


def _admitted(name: str) -> _Call:
    if not _NUMPY.fullmatch(name):
        raise ValueError(f"it asks for {name.replace(' ', '.')!r:.80}, which is not plain data")
    return _Call(name.split()[1])


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"it has a {type(value).__name__} in place of a name")
    return value


def _follow(data: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop_from(start: int) -> list[Any]:
        items, stack[start:] = stack[start:], []
        return items

    for opcode, argument, _ in pickletools.genops(data):
        match name := opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if name == "EMPTY_DICT" else [])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(pop_from(marks.pop() if name == "TUPLE" else -int(name[-1]))))
            case "APPEND" | "APPENDS":
                items = pop_from(-1 if name == "APPEND" else marks.pop())
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = pop_from(-2 if name == "SETITEM" else marks.pop())
                stack[-1].update(zip(map(_text, items[::2]), items[1::2], strict=True))
            case "GLOBAL":
                stack.append(_admitted(_text(argument)))
            case "STACK_GLOBAL":
                stack.append(_admitted(" ".join(pop_from(-2))))
            case "REDUCE":
                function, arguments = pop_from(-2)
                stack.append(_Call(function.name, arguments))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case _ if name in _CONSTANTS or _LITERALS.fullmatch(name):
                stack.append(_CONSTANTS.get(name, argument))
            case _:
                raise ValueError(f"it uses the opcode {name}, which plain data does not need")
    return stack.pop()


class _Builder:
    def __init__(self) -> None:
        self._values: Iterator[int] = itertools.count()
        self._bytes = 0

    def value(self, item: Any, depth: int) -> Any:
        if depth > _DEEPEST or next(self._values) > _MOST_VALUES or self._bytes > _MOST_BYTES:
            raise ValueError("it is too large or too deeply nested")
        if isinstance(item, dict):
            return {key: self.value(inner, depth + 1) for key, inner in item.items()}
        if isinstance(item, (list, tuple)):
            return type(item)(self.value(inner, depth + 1) for inner in item)
        if not isinstance(item, _Call):
            self._bytes += len(item) if isinstance(item, (str, bytes)) else 0
            return item
        if item.name == "scalar":
            return self._numbers(*item.arguments).item()
        _, shape, dtype, column_major, content = item.state
        if isinstance(content, list):
            objects = self.value(content, depth + 1)
            return objects[0] if shape == () else objects
        if not isinstance(shape, tuple) or not all(isinstance(size, int) for size in shape):
            raise ValueError("an array's shape is not whole numbers")
        return self._numbers(dtype, content).reshape(shape, order="F" if column_major else "C")

    def _numbers(self, dtype: _Call, content: str | bytes) -> np.ndarray:
        code = _text(dtype.state[1]) + _text(dtype.arguments[0])
        if not re.fullmatch(r"[<>|=](b1|[iu][1248]|f[248]|[SU][0-9]{1,5})", code):
            raise ValueError(f"it has an array of the type {code!r:.40}")
        content = content.encode("latin-1") if isinstance(content, str) else content
        self._bytes += len(content)
        array = np.frombuffer(content, code)
        if array.dtype.kind == "U":
            content.decode("utf-32-be" if code[0] == ">" else "utf-32-le")  # NumPy does not check.
        return array.copy()
