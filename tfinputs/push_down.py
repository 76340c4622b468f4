"""Hands the leading ops to the source, which can skip features or read bytes in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tfinputs.ops.base import BuiltIn, Nothing
from tfinputs.ops.raw import DecodeRaw
from tfinputs.ops.resizing import DecodeImage, RandomResizedCrop, Resize, ResizeShortSide
from tfinputs.ops.shapes import Rename, Select
from tfinputs.sources.base import Source
from tfinputs.sources.images import predecoded
from tfinputs.spec import Feature


def push_down(source: Source, ops: Sequence[Any]) -> tuple[Source, Sequence[Any]]:
    """Returns a source and ops with the same result and the same places, but faster."""
    ops, needed = list(ops), list[str]()
    for place, op in enumerate(ops):
        if type(op) is Select:
            names = list(dict.fromkeys([*op.keys, *needed]))
            if all(name in source.spec for name in names):  # If not, the op says what is wrong.
                source = source.narrowed(names)
        elif type(op) is DecodeRaw:
            dropped = any(type(e) is Select and op.key not in e.keys for e in ops[:place])
            if not dropped and -1 not in op.shape and source.spec.get(op.key) == Feature((), bytes):
                raw = source.with_raw(op.key, Feature(op.shape, op.dtype, encoding="raw"))
                if raw is not None:
                    source, ops[place] = raw, Nothing()
                    continue
            needed.append(op.key)
        else:
            break
    return source, tuple(ops)


def with_handles(source: Source, ops: Sequence[Any]) -> tuple[Source, Sequence[Any]]:
    """Has the op that first resizes a predecoded image read its pixels from where they are kept.

    The source then gives only handles, which mean nothing outside this process.
    """
    ops = list(ops)
    for key in source.spec:
        if (handled := predecoded.with_handles(source, key)) is None:
            continue
        for place, op in enumerate(ops):
            if type(op) is Rename:
                key = op.names.get(key, key)
            elif not isinstance(op, BuiltIn) or (type(op) is not Select and repr(key) in repr(op)):
                if (reading := _reading_handles(op, key)) is not None:
                    source, ops[place] = handled, reading
                break
    return source, tuple(ops)


def _reading_handles(op: Any, key: str) -> BuiltIn | None:
    if type(op) not in (Resize, ResizeShortSide, RandomResizedCrop) or key in op.nearest or op.axes:
        return None
    if type(op) is Resize:
        way: dict[str, Any] = {"size": op.size, "method": op.method, "antialias": op.antialias}
        return DecodeImage(key, **way) if op.keys == (key,) else None
    return op if op.channels == 3 and op.dtype != "uint16" and not op.orient else None
