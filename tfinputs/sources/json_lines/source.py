"""JSONLines: a JSON object on each line."""

from __future__ import annotations

import dataclasses
import functools
import io
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfinputs._process import progress
from tfinputs.dense import flat
from tfinputs.dense.flat import Flat
from tfinputs.errors import DamageError, DataError, seems_misspelt
from tfinputs.sources import arrow_columns, base, cells
from tfinputs.sources.arrow_columns import Column, Features, pa
from tfinputs.sources.json_lines import objects
from tfinputs.sources.unpacked import Unpacked, numbered_lines
from tfinputs.spec import STRING, Arrays, Feature, length_key
from tfinputs.storage import text
from tfinputs.storage.files import Files
from tfinputs.storage.foreign import foreign

SUFFIXES = (".jsonl", ".ndjson", ".json")

# A line is kept as it is, with its file and number, so that one copy serves any choice of features.
_LAYOUT = cells.Layout({"text": Feature((), STRING), "place": Feature((2,), np.int64)})
_SCANNED_BYTES = 2**24


def recognises(path: str) -> bool:
    if text.suffix(path) != ".json":
        return text.suffix(path) in SUFFIXES
    # Metadata has this suffix too, but does not have an object on each of two lines.
    lines = (line.strip() for _, block in text.blocks(path) for line in io.BytesIO(block))
    first = list(itertools.islice(filter(None, lines), 2))
    return len(first) == 2 and first[0][:1] + first[0][-1:] + first[1][:1] == b"{}{"


def _produce(files: Files) -> Iterator[tuple[Any, Any]]:
    for file, numbers, lines in numbered_lines(files):
        ones = np.ones(len(lines), np.int64)
        places = np.column_stack([file * ones, numbers]).reshape(-1)
        rows = {"text": Flat(np.array(lines, object), ones), "place": Flat(places, 2 * ones)}
        yield _LAYOUT.encode(rows)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class JSONLines(Unpacked):
    """A feature for each key of the objects. A line that is no JSON object counts as damage.

    Attributes:
        paths: A file, glob or folder, or a list of those. Compression is told by content.
        features: None reads all keys, a nested one as "outer/inner". A list of names reads those.
            A dict gives each as a `Feature`, as the key that it comes from, or as None.
        resources: Limits on the copy from which lines are read by index.
    """

    features: Features = None

    _columns: dict[str, Column] = dataclasses.field(init=False, repr=False)
    _first_bad: int | None = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._find_files(SUFFIXES, recognises)
        self._keep(_LAYOUT.features, functools.partial(_produce, self._files))
        found = self._cached(repr(self.features), self._scan)
        keys, columns = objects.keys_of(found["seen"]), {}
        declared_as = self.features if isinstance(self.features, Mapping) else {}
        unread = keys.keys() - declared_as.keys()
        for name, given in declared_as.items():
            # With a default it may be absent throughout, unless it looks like a slip of the pen.
            is_optional = isinstance(given, Feature) and given.default is not None
            if is_optional and not seems_misspelt(name, unread):
                keys.setdefault(name, [])
        chosen = arrow_columns.wanted(self.features, keys, str(self), self._notes)
        for name, (key, declared) in chosen.items():
            gaps = found["counts"].get(key, 0) < found["good"]
            columns[name] = Column(key, declared or objects.feature(key, keys[key], gaps))
        spec = {name: column.feature for name, column in columns.items()}
        vars(self).update(_columns=columns, spec=spec, _first_bad=found["first_bad"])

    def _place(self, place: Any) -> str:
        return f"{self._files.paths[place[0]]}, line {place[1]}"

    def _lines(self, indices: np.ndarray) -> Iterator[tuple[bytes, list[int]]]:
        batch = _LAYOUT.decode(_LAYOUT.features, *self._store.read(indices))
        return zip(batch["text"], batch["place"].tolist(), strict=True)

    def _all_lines(self) -> Iterator[tuple[bytes, list[int]]]:
        # Not by `scan.chunks`, whose small reads of strings make opening 40% slower.
        with progress(f"Reading the keys of {self}", len(self)) as bar:
            for start in range(0, len(self), 2**14):
                rows = np.arange(start, min(start + 2**14, len(self)))
                parts = self._store.locate(rows)[0][:, 0] // _SCANNED_BYTES
                for part in np.split(rows, np.flatnonzero(np.diff(parts)) + 1):
                    yield from self._lines(part)
                    bar.update(len(part))

    def _parsed(self, line: bytes, place: Any) -> dict[str, Any]:
        try:
            return objects.parsed(line)
        except (ValueError, RecursionError) as error:
            why = getattr(error, "msg", error)
            raise DamageError(
                f"{self._place(place)}, is not a JSON object: {why}. Mend that line, or pass "
                "on_error='skip' to InputFn."
            ) from None

    def _scan(self) -> dict[str, Any]:
        """Looks at every line, so that no later one can hold a surprise."""
        census, first_bad = objects.Census(self.features, self._place), None
        for row, (line, place) in enumerate(self._all_lines()):
            try:
                census.add(self._parsed(line, place), place)
            except DamageError as error:
                first_bad = row if first_bad is None else first_bad
                # A file that starts like one large JSON value is of another format, not damaged.
                if place[1] == 1 and (line.strip() == b"{" or line.lstrip()[:1] == b"["):
                    path = self._files.paths[place[0]]
                    what = f"{path} is one JSON value. Write each example as a line of its own."
                    raise DataError(foreign(path) or what) from None
                if not census.good and row >= min(len(self), 100) - 1:
                    raise DataError(
                        str(error).rsplit(". Mend", 1)[0] + ". Check the path."
                    ) from None
        return {**census.summary(), "first_bad": first_bad}

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        lines = list(self._lines(base.check_indices(self, indices)))
        parsed = [self._parsed(*line) for line in lines]
        columns, arrays = {name: self._columns[name] for name in self.spec}, {}
        for key, feature in columns.values():
            values = [each.get(key) for each in parsed]
            try:
                arrays[key] = objects.array(values, feature)
            except (pa.ArrowException, OverflowError, UnicodeError) as error:
                for i in range(len(indices)) if len(indices) > 1 else ():
                    self.read(indices[i : i + 1], seeds[i : i + 1])  # One of them raises.
                kind = DamageError if isinstance(error, UnicodeError) else DataError
                raise kind(
                    f"{self._place(lines[0][1])}: {key!r} does not fit {feature!r}: {error}. Mend "
                    "that line, or leave the key out with `features`."
                ) from None
        rows = arrow_columns.flat_rows(columns, (lambda i: self._place(lines[i][1]), arrays))
        batch: Arrays = {}
        for name, feature in self.spec.items():
            lengths = rows[key].values if (key := length_key(name)) in rows else None
            batch |= flat.dense(name, feature, rows[name], lengths)
        return batch

    def check_intact(self) -> None:
        if self._first_bad is not None:
            self.read(np.array([self._first_bad]), np.zeros(1, np.int64))

    def cache_identity(self) -> Any:
        return ["JSONLines", self._files.identities, arrow_columns.identity(self._columns)]
