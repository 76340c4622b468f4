"""The changes that may speed up each stage of a pipeline, built so that `bench` can time them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tfinputs.account import DECODE, READ
from tfinputs.callers import share_of
from tfinputs.dense import compiled
from tfinputs.errors import Error
from tfinputs.input_fn import InputFn
from tfinputs.order import Blocks
from tfinputs.resources import thread_count
from tfinputs.sources import mixture, sequential
from tfinputs.sources.base import Source
from tfinputs.sources.images import notes as jpeg_notes
from tfinputs.sources.mapped import Mapped
from tfinputs.sources.python import Indexable
from tfinputs.sources.wrapper import Derived, leaves, rebuilt
from tfinputs.spec import STRING, Arrays, Feature
from tfinputs.storage.index import Index
from tfinputs.storage.paths import is_remote

Trial = tuple[str, Callable[[], AbstractContextManager[InputFn]]]

_SAMPLE_ROWS, _SAMPLE_IMAGES = 4096, 256
_IMAGE_FILES = (b"\xff\xd8", b"\x89PNG")
_MOST_PROCESSES = 16
_MOST_REQUESTS = 1024


def for_stage(fn: InputFn, stage: str, hosts: int, rows: int) -> Iterator[Trial]:
    """Yields each remedy that `fn` lacks, with what builds it. A sample has about `rows`."""

    def trial(**changes: Callable[[], Any]) -> Callable[[], AbstractContextManager[InputFn]]:
        return lambda: contextlib.nullcontext(
            dataclasses.replace(fn, start_step=None, **{n: make() for n, make in changes.items()})
        )

    source, resources = fn.source, fn.source.traits.resources
    parts = list(mixture.within(source))
    in_python = any(isinstance(part, (Mapped, Indexable)) for part in parts)
    if stage in (READ, "map") and in_python:
        count = min(thread_count(resources), _MOST_PROCESSES)
        if count > max(resources.processes, 1):
            more = functools.partial(_with_resources, source, processes=count)
            yield f"Give the source Resources(processes={count}).", trial(source=more)
    if stage in (READ, "map", DECODE) and any(isinstance(part, Mapped) for part in parts):
        cached = trial(source=lambda: _sample(rebuilt(source, _keyed), rows).cache())
        yield "Keep the results, with source.map(function, cache_key=...).cache().", cached
    if stage == READ and any(map(_is_remote, leaves(source))) and not fn.pipeline.streams:
        count = min(max(4 * (resources.requests or 128), 256), _MOST_REQUESTS)
        more = functools.partial(_with_resources, source, requests=count)
        yield f"Give the source Resources(requests={count}).", trial(source=more)
    if stage == READ and fn.shuffle is True and fn.training is not False and not in_python:
        blocks = Blocks(lanes=max(math.gcd(share_of(fn).global_batch, 8 * hosts), hosts))
        advice = f"Read in block order, with shuffle=Blocks(lanes={blocks.lanes})."
        yield advice, trial(shuffle=lambda: blocks)
    for key in _image_keys(source) if stage not in (READ, "map") else ():
        sample = functools.partial(_sample, source, min(rows, _SAMPLE_IMAGES))
        advice = f"Decode once, with source.predecode({key!r})."
        yield advice, trial(source=lambda sample=sample, key=key: sample().predecode(key))  # type: ignore[misc]
        if compiled.available() and (own := leaves(source)[0].shared_index()):
            advice = f"Index the JPEGs, with `tfinputs index TARGET --images={key}`."
            yield advice, functools.partial(_with_notes, fn, sample, key, own)


def notes(fn: InputFn) -> list[str]:
    """Returns what is known to be missing, whatever the timings."""
    found = []
    if sequential.needs_download(fn.source):
        found.append("The data has no index, so each host scans it first. Run `tfinputs index`.")
    if not compiled.available() and _image_keys(fn.source):
        found.append(compiled.MISSING)
    return found


def otherwise(stage: str, tried: Sequence[str]) -> str:
    """Returns the advice for a stage that no remedy has helped."""
    none = f"No remedy helped, of {len(tried)} tried." if tried else "There is no remedy to try."
    if stage == READ:
        return f"{none} Use faster storage, or raise Resources(memory=) until the data fits."
    if stage in (DECODE, "map"):
        return f"{none} Use more cores, or store the results once with tfinputs.convert."
    return f"{none} Use more cores, or move {stage} into the model."


def _image_keys(source: Source) -> list[str]:
    """Returns the features that are image files, by the first example."""
    keys = [key for key, feature in source.spec.items() if feature == Feature((), STRING)]
    with contextlib.suppress(Error):
        first = source[0] if keys else {}
        keys = [key for key in keys if first[key].startswith(_IMAGE_FILES)]
        return [*keys, *source.with_encoded_images()[1]]
    return []


def _is_remote(leaf: Source) -> bool:
    return any(map(is_remote, leaf.storage_layout().get("files", ())))


def _with_resources(source: Source, **changes: int) -> Source:
    def change(part: Any) -> Source:
        if isinstance(part, Mapped):  # It takes its workers from its source when it is made.
            return dataclasses.replace(part)
        if "resources" not in getattr(part, "__dataclass_fields__", ()):
            return part
        return dataclasses.replace(part, resources=dataclasses.replace(part.resources, **changes))

    return rebuilt(source, change)


def _keyed(part: Source) -> Source:
    needs_key = isinstance(part, Mapped) and part.cache_key is None
    return dataclasses.replace(part, cache_key="bench") if needs_key else part  # type: ignore[type-var]


class _Passing(Derived):
    """The rows of a source without its identity, so that nothing is left in the cache folder."""

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        return self.source.read(indices, seeds)


@dataclasses.dataclass(frozen=True, eq=False)
class _Indexed(_Passing):
    index: Index

    def shared_index(self) -> Index:
        return self.index


@contextlib.contextmanager
def _with_notes(
    fn: InputFn, sample: Callable[[], Source], key: str, own: Index
) -> Iterator[InputFn]:
    with tempfile.TemporaryDirectory() as folder:
        index, source = Index(own.files, folder, own.resources), sample()
        index.write(jpeg_notes.sections(source, key))
        yield dataclasses.replace(fn, source=_Indexed(source, index), start_step=None)


def _sample(source: Source, rows: int) -> Source:
    count = min(max(rows, 16), _SAMPLE_ROWS, len(source))
    return _Passing(source.select(np.linspace(0, len(source) - 1, count).astype(np.int64)))
