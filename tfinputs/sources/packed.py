"""Several sequences in each row of fixed length, with segment ids and positions."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfinputs import hashing
from tfinputs._process import log
from tfinputs.dense.arrays import zeros
from tfinputs.errors import ConfigError, DataError, check_choice, check_int
from tfinputs.sources import base, packing, scan, sizing, subset
from tfinputs.sources.mapped import require_unweighted
from tfinputs.sources.wrapper import Computed
from tfinputs.spec import Arrays, Feature, Spec
from tfinputs.storage import cache


def _counting_up(counts: np.ndarray) -> np.ndarray:
    """Returns 0 to count - 1 for each count, end to end."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Packed(Computed):
    """See `Source.pack`."""

    lengths: Any  # By feature name, once constructed.
    overlong: str = "error"

    _sizes: np.ndarray = dataclasses.field(init=False, repr=False)
    _rows: Arrays = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        given = self.lengths
        if not isinstance(given, Mapping):
            varying = [name for name, f in self.source.spec.items() if f.shape[:1] == (None,)]
            given = dict.fromkeys(varying, check_int("pack's length", given))
        if not given:
            raise ConfigError(
                f"pack({self.lengths!r}) finds no feature that varies in length among "
                f"{list(self.source.spec)}. Name those to pack, as in {{'x': 512}}."
            )
        checked = {
            name: check_int(f"The length of {name!r}", n, most=scan.LONGEST)
            for name, n in given.items()
        }
        object.__setattr__(self, "lengths", dict(sorted(checked.items())))
        check_choice("overlong", self.overlong, ("error", "drop"))
        require_unweighted(self.source, "pack")
        for name in self.lengths:
            if None in base.require_feature(self.source, name, "pack").shape[1:]:
                raise ConfigError(f"{name!r} varies in more than its length and cannot be packed.")
        source = self.source.narrowed(list(self.lengths))
        sizes, damaged = scan.lengths(source, list(self.lengths))
        vars(self).update(source=subset.with_damage(source, damaged, "pack"), _sizes=sizes)
        base.check_nesting(self)
        vars(self).update(_rows=self._pack(damaged))

    def _pack(self, damaged: np.ndarray) -> Arrays:
        room = np.array(list(self.lengths.values()))
        fits = (self._sizes <= room).all(axis=1)
        kept, overlong = np.setdiff1d(np.flatnonzero(fits), damaged, True), np.flatnonzero(~fits)
        if len(overlong):
            what = (
                f"{len(overlong):,} of the {fits.size:,} examples of {self.source} are "
                f"longer than a row of {self.lengths}, first example {overlong[0]}"
            )
            if self.overlong == "error":
                needed = dict(zip(self.lengths, self._sizes.max(axis=0).tolist(), strict=True))
                raise DataError(f"{what}. Pack to {needed}, or pass overlong='drop'.")
            lost, total = self._tokens(overlong), self._tokens(slice(None))
            shares = ", ".join(f"{lost[n]:,} of the {total[n]:,} tokens of {n!r}" for n in lost)
            log.warning("%s; they are left out, with %s.", what, shares)
        if not len(kept):
            raise DataError(f"No example of {self.source} fits {self.lengths}.")
        build = functools.partial(packing.pack, self._sizes[kept], room)
        key = self.cache_identity()
        rows = (
            cache.cached_arrays(self.traits.resources, "packing-v1", key, build) if key else build()
        )
        # A damaged example gets a row of its own, so that skipping the row loses no other.
        members = np.append(kept[rows["members"]], damaged)
        starts = np.append(rows["starts"], len(kept) + 1 + np.arange(len(damaged)))
        return {"members": sizing.compact(members, fits.size), "starts": starts}

    def _tokens(self, examples: Any) -> dict[str, int]:
        """Returns the summed lengths of some examples, by feature."""
        sums = self._sizes[examples].sum(axis=0, dtype=np.int64).tolist()
        return dict(zip(self.lengths, sums, strict=True))

    def __len__(self) -> int:
        return len(self._rows["starts"]) - 1

    @functools.cached_property
    def spec(self) -> Spec:
        spec = {}
        for name, length in self.lengths.items():
            feature = self.source.spec[name]
            spec[name] = Feature((length, *feature.shape[1:]), feature.dtype)
            spec[f"{name}_segment_ids"] = spec[f"{name}_positions"] = Feature((length,), np.int32)
        return spec

    @property
    def metadata(self) -> Mapping[str, Any]:
        members = self._rows["members"]
        kept, dropped = self._tokens(members), len(self._sizes) - len(members)
        fill = {name: kept[name] / (len(self) * length) for name, length in self.lengths.items()}
        facts = {"examples": len(members), "dropped": dropped, "fill": fill}
        if self.overlong == "drop":
            total = self._tokens(slice(None))
            facts["dropped_tokens"] = {name: total[name] - kept[name] for name in total}
        return {**self.source.metadata, "packing": facts}

    def _members(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each sequence's position in `indices`, its segment in that row, and its index."""
        starts = self._rows["starts"]
        counts = starts[indices + 1] - starts[indices]
        row, segment = np.repeat(np.arange(len(indices)), counts), _counting_up(counts)
        return row, segment, self._rows["members"][starts[indices][row] + segment].astype(np.int64)

    def parent_rows(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        row, _, members = self._members(indices)
        return row, members

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        row, segment, members = self._members(base.check_indices(self, indices))
        batch = base.load(self.source, members, hashing.fold(seeds[row], -5, segment))
        out = {name: zeros((len(indices), *f.shape), f.dtype) for name, f in self.spec.items()}  # type: ignore[arg-type]
        for name, measured in zip(self.lengths, self._sizes[members].T, strict=True):
            sizes = scan.row_lengths(self.source, batch, name)
            if (changed := sizes != measured).any():
                i = changed.argmax()
                raise DataError(
                    f"Example {members[i]} of {self.source}: {name!r} has the length "
                    f"{sizes[i]}, but had {measured[i]} when it was packed. Lengths must not be "
                    "random or differ in evaluation; after changing a function, change its "
                    "cache_key."
                )
            owner, position = np.repeat(np.arange(len(members)), sizes), _counting_up(sizes)
            where = row[owner], _counting_up(np.bincount(row[owner], minlength=len(indices)))
            out[name][where] = batch[name][owner, position]
            out[f"{name}_segment_ids"][where] = segment[owner] + 1
            out[f"{name}_positions"][where] = position
        return out

    def fingerprint(self) -> str:
        sizes = hashing.fold(np.arange(self._sizes.size), self._sizes.reshape(-1)).sum()
        return f"{self.source.fingerprint()}.pack({self.lengths}, {sizes})"

    def cache_identity(self) -> Any:
        whole = self.source.cache_identity()
        return None if whole is None else [whole, self.lengths]
