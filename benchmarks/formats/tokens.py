"""Packed, shuffled batches from tokens that were kept by an earlier run."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import pathlib
import tracemalloc
from collections.abc import Iterator
from typing import Any

import numpy as np

import tfinputs
from benchmarks.formats.common import CORES
from benchmarks.harness import Checker, Contender, Limit, Ratio, Workload, made

LENGTH, BATCH = 1024, 32
PER_DOCUMENT = "Bytes for each further document"

# Documents, and their mean length. The second and third are short, so that there are many.
_WEB, _FEW, _MANY = (30_000, 600), (100_000, 40), (1_000_000, 40)
_OURS = ("tensorflow", "tfinputs.input_fn", "tfinputs.sources.tabular.source")
_measured: dict[str, float] = {}


def _corpus(folder: pathlib.Path, size: tuple[int, int]) -> pathlib.Path:
    """Lengths are log-normal. A document counts up from a random id, so a piece can be checked."""

    def make(path: pathlib.Path) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        rng, (count, mean) = np.random.default_rng(0), size
        lengths = 1 + rng.lognormal(np.log(mean) - 0.5, 1, count).astype(np.int32)
        ends = np.append(0, np.cumsum(lengths)).astype(np.int32)
        ids = np.arange(ends[-1], dtype=np.int32)
        ids += np.repeat(rng.integers(0, 2**16, count, np.int32), lengths)
        ids = ids.astype(np.uint16)
        path.mkdir()
        np.save(path / "ids.npy", ids)
        np.save(path / "ends.npy", ends)
        pq.write_table(pa.table({"ids": pa.ListArray.from_arrays(ends, ids)}), path / "ids.parquet")

    return made(folder / "tokens-{}-{}".format(*size), make)


def _rows(size: tuple[int, int], folder: pathlib.Path) -> tfinputs.Source:
    return tfinputs.Table(_corpus(folder, size) / "ids.parquet").cache().pack(LENGTH, split=True)


def _ours(size: tuple[int, int], folder: pathlib.Path) -> Iterator[Any]:
    return tfinputs.InputFn(_rows(size, folder), batch_size=BATCH, training=True).numpy()


class _Documents:
    """Mapped arrays: the quickest source that Grain can be given."""

    def __init__(self, path: pathlib.Path) -> None:
        self._path, self._ends = path, np.load(path / "ends.npy")

    @functools.cached_property
    def _ids(self) -> np.ndarray:
        return np.asarray(np.load(self._path / "ids.npy", mmap_mode="r"))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {"ids": self._ids[self._ends[index] : self._ends[index + 1]]}


def _grain(workers: int, folder: pathlib.Path) -> Iterator[Any]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    shuffled = grain.MapDataset.source(_Documents(_corpus(folder, _WEB))).seed(0).shuffle().repeat()
    documents = shuffled.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    rows = grain.experimental.ConcatThenSplitIterDataset(documents, length_struct={"ids": LENGTH})
    return iter(rows.batch(BATCH).mp_prefetch(grain.MultiprocessingOptions(num_workers=workers)))


def _prepacked(folder: pathlib.Path) -> pathlib.Path:
    def make(path: pathlib.Path) -> None:
        import datasets
        import pyarrow as pa

        rows = _rows(_WEB, folder)
        indices = np.arange(len(rows))
        columns = {
            name: pa.FixedSizeListArray.from_arrays(values.reshape(-1), LENGTH)
            for name, values in rows.read(indices, indices).items()
        }
        datasets.Dataset(pa.table(columns)).save_to_disk(path)

    return made(folder / "tokens-packed-rows", make)


def _datasets(columns: list[str], folder: pathlib.Path) -> Iterator[Any]:
    import datasets

    rows = datasets.load_from_disk(_prepacked(folder)).select_columns(columns)
    rows = rows.with_format("numpy", dtype=None)  # Or it would widen all to int64.
    for epoch in itertools.count():
        yield from rows.shuffle(epoch, keep_in_memory=True).iter(BATCH, drop_last_batch=True)


def _checker(folder: pathlib.Path) -> Checker:
    turns = itertools.count()

    def check(batch: Any) -> bool:
        if batch["ids"].shape != (BATCH, LENGTH):
            raise AssertionError(f"A batch has the shape {batch['ids'].shape}.")
        if (segments := batch.get("ids_segment_ids")) is not None:
            inside = (np.diff(segments) == 0) & (segments[:, 1:] > 0)
            if inside.mean() < 0.9 or (np.diff(batch["ids"].astype(np.uint16))[inside] != 1).any():
                raise AssertionError("A segment is not a piece of one document.")
        return next(turns) == 100

    return check


def _growth(folder: pathlib.Path) -> Iterator[Any]:
    """Measures what Python and NumPy hold at most, from the start to the first batch."""
    peaks, indices = [], np.arange(BATCH)
    for size in (_FEW, _FEW, _MANY):  # The first time also loads modules.
        tracemalloc.start()
        batch = _rows(size, folder).read(indices, indices)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    _measured[PER_DOCUMENT] = (peaks[2] - peaks[1]) / (_MANY[0] - _FEW[0])
    yield batch


def _prepare(folder: pathlib.Path) -> None:
    _rows(_WEB, folder)
    if _COLUMNS:
        _prepacked(folder)


def _prepare_both(folder: pathlib.Path) -> None:
    for size in (_FEW, _MANY):
        _rows(size, folder)


_GRAIN = {"Grain": 0, f"Grain, {CORES} workers": CORES}
_HUGGING_FACE = "Hugging Face datasets, packed beforehand"
_COLUMNS = (
    {
        _HUGGING_FACE: ["ids", "ids_segment_ids", "ids_positions"],
        "The same, without segment ids and positions": ["ids"],
    }
    if importlib.util.find_spec("datasets")
    else {}
)

WORKLOADS = [
    Workload(
        "tokens-packed",
        f"Kept tokens, packed and shuffled: rows of {LENGTH:,}, batch {BATCH}",
        _prepare,
        [
            Contender("tfinputs", functools.partial(_ours, _WEB), _OURS),
            *(Contender(n, functools.partial(_grain, w), ["grain"]) for n, w in _GRAIN.items()),
            *(
                Contender(n, functools.partial(_datasets, c), ["datasets"])
                for n, c in _COLUMNS.items()
            ),
        ],
        checker=_checker,
        targets=[Ratio(5, list(_GRAIN)), *[Ratio(2, [_HUGGING_FACE])] * bool(_COLUMNS)],
    ),
    Workload(
        "tokens-scale",
        "Kept tokens, packed and shuffled: 4 and 40 million, in short documents",
        _prepare_both,
        [
            Contender("4 million", functools.partial(_ours, _FEW), _OURS),
            Contender("40 million", functools.partial(_ours, _MANY), _OURS),
        ],
        checker=_checker,
        targets=[Ratio(0.9, ["4 million"], "40 million"), Limit("first", most=1, of="40 million")],
    ),
    Workload(
        "tokens-memory",
        "Kept tokens, packed: the memory of a million documents against a tenth of them",
        _prepare_both,
        [Contender("tfinputs", _growth, _OURS[2:])],
        checker=_checker,
        targets=[Limit(PER_DOCUMENT, most=16)],
        once=True,
        rounds=1,
        extra=lambda: _measured,
    ),
]
