"""Hands the leading ops to the source, which can skip features or read bytes in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tfinputs.ops.base import Nothing
from tfinputs.ops.raw import DecodeRaw
from tfinputs.ops.shapes import Select
from tfinputs.sources.base import Source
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
