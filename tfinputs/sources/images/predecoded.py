"""`predecode`: a source's images, decoded once and then read from where they are kept."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfinputs.dense import arrays, photos
from tfinputs.dense.decoder import Decoder
from tfinputs.errors import ConfigError, DamageError, check_int
from tfinputs.sources import base, cached, cells
from tfinputs.sources.base import Source
from tfinputs.sources.damage import loader
from tfinputs.sources.images.access import SourceAccess
from tfinputs.sources.mixture import Mixture
from tfinputs.sources.subset import Selection
from tfinputs.spec import STRING, Arrays, Feature
from tfinputs.storage.row_store import RowStore

_FILE, _PIXELS = Feature((), STRING), Feature((None, None, 3), np.uint8)
_SIDES = "_sides"
_SAMPLES = 32
_LONGEST = 2**14


def _shrunk(sides: Any, short_side: int | None) -> np.ndarray:
    """Returns heights and widths whose short side is at most `short_side`."""
    sides = np.asarray(sides, np.int64)
    short = np.maximum(sides.min(-1, keepdims=True), 1)
    return -(-sides * np.minimum(short, short_side or short) // short)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Predecoded(cached.Precomputed):
    """See `Source.predecode`.

    A row of the store holds the other features and the image's sides, as `cells` lays them out,
    and then a last cell of pixels. So a crop reads the lines that it needs, and no more.
    """

    key: str
    short_side: int | None = None

    def __post_init__(self) -> None:
        source, key = self.source, self.key
        if self.short_side is not None:
            check_int("short_side", self.short_side, most=_LONGEST)
        if base.require_feature(source, key, "predecode") != _FILE:
            encoded, images = source.with_encoded_images()
            if list(images) != [key] or encoded.spec[key] != _FILE:
                raise ConfigError(
                    f"predecode needs an image file in each example, but {key!r} of {source} is "
                    f"{source.spec[key]!r}. Read it as bytes, or keep it as it is with cache()."
                )
            source = encoded
        cached.check_repeatable(source)
        others = {name: feature for name, feature in source.spec.items() if name != key}
        layout = cells.Layout({**others, _SIDES: Feature((2,), np.int32)})
        vars(self).update(source=source, _spec={**source.spec, key: _PIXELS}, _layout=layout)
        base.check_nesting(self)
        self._keep()

    def _photos(self, indices: np.ndarray, files: np.ndarray) -> photos.Photos:
        return photos.Photos(SourceAccess(self.source), Decoder(self.key, 3), files, indices)

    def _keep(self) -> None:
        """Fills the store now: in memory if the pixels fit, and else in the cache folder."""
        count, resources, load = len(self), self.source.traits.resources, loader(self.source)
        sample: list[Any] = [np.zeros((0, 2), np.int32)]
        for row in np.linspace(0, count - 1, min(count, _SAMPLES)).astype(np.int64)[:, None]:
            with contextlib.suppress(DamageError):
                sample.append([self._photos(row, load(row)[self.key]).whole().shape[:2]])
        sides, identity = np.concatenate(sample), self.cache_identity()

        def estimate(short_side: int | None) -> int:
            return 3 * count * int(_shrunk(sides, short_side).prod(1).sum()) // max(len(sides), 1)

        size = estimate(self.short_side)
        budget = "memory" if identity is None or resources.memory > resources.disk else "disk"
        limit = getattr(resources, budget)
        fitting = [side for side in range(8, 2049, 8) if 1.1 * estimate(side) <= limit]
        fitting = [side for side in fitting if estimate(side) < size]
        advice = f"Or give short_side={fitting[-1]}, which would fit." if fitting else ""
        if size > 2 * limit:
            raise ConfigError(
                f"The pixels of {self.source} take about {size:,} bytes, and Resources.{budget} "
                f"allows {limit:,}. Raise Resources({budget}=...). {advice}".strip()
            )

        def build(key: Any) -> None:
            name = f"the pixels of {self.source}"
            store = RowStore(resources, key, self._produce, name=name, advice=advice, count=count)
            len(store)  # This fills it.
            vars(self).update(_store=store)

        if budget == "memory":
            return build(None)
        if size <= resources.memory:
            with contextlib.suppress(ConfigError):  # The estimate was too low.
                return build(None)
        return build([cells.VERSION, identity, repr(self.source.spec)])

    def _produce(self) -> Iterator[tuple[Any, Any]]:
        return cached.stored_rows(self.source, self._rows, self._layout.cells + 1)

    def _rows(self, indices: np.ndarray) -> Arrays:
        """Returns the "data" and the "sizes" of some rows of the store."""
        from PIL import Image

        batch, images = loader(self.source)(indices), []
        files = self._photos(indices, batch[self.key])
        for row in range(len(indices)):
            image = files[row : row + 1].whole()
            height, width = _shrunk(image.shape[:2], self.short_side).tolist()
            if (height, width) != image.shape[:2]:
                small = Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR)
                image = np.asarray(small)
            images.append(image)
        sides = np.array([image.shape[:2] for image in images], np.int32).reshape(-1, 2)
        data, sizes = self._layout.encode_dense({**batch, _SIDES: sides})
        heads = np.split(data, sizes.sum(1).cumsum())
        pieces = [part.ravel() for pair in zip(heads, images, strict=False) for part in pair]
        sizes = np.column_stack([sizes, [image.size for image in images]])
        return {"data": np.concatenate([data[:0], *pieces]), "sizes": sizes}

    @property
    def store_number(self) -> int:
        return id(self._store)

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Arrays:
        offsets, sizes = self._store.locate(indices := base.check_indices(self, indices))
        if (sizes < 0).any():
            self._rows(first := indices[sizes[:, 0] < 0][:1])  # It raises the cause.
            raise DamageError(
                f"Example {first[0]} of {self.source} could not be read when it was decoded. "
                "Remove the cache folder's entry, or leave the example out with source.select."
            )
        heads = sizes[:, :-1]
        data = self._store.gather(offsets[:, 0], heads.sum(1))
        starts = heads.cumsum().reshape(heads.shape) - heads
        names = [*(name for name in self._spec if name != self.key), _SIDES]
        batch = self._layout.decode(names, data, starts, heads)
        handles = np.zeros(len(indices), photos.HANDLE)
        handles["magic"], handles["store"] = photos.HANDLE_MAGIC, self.store_number
        handles["offset"], handles["sides"] = offsets[:, -1], (sides := batch.pop(_SIDES))
        if self._spec.get(self.key) == _FILE:
            batch[self.key] = handles.view(f"V{handles.itemsize}").astype(STRING)
        elif self.key in self._spec:
            images = self.lines(handles, np.pad(sides, [(0, 0), (2, 0)]))
            batch |= arrays.stack(self.key, _PIXELS, images)
        return batch

    def lines(self, handles: np.ndarray, boxes: np.ndarray) -> list[np.ndarray]:
        """Returns the whole lines that each box touches. They are views, if they are in memory."""
        steps = 3 * handles["sides"][:, 1].astype(np.int64)
        sizes = boxes[:, 2] * steps
        data, starts = self._store.fetch(handles["offset"] + boxes[:, 0] * steps, sizes)
        spans = zip(starts.tolist(), sizes.tolist(), boxes[:, 2].tolist(), strict=True)
        return [data[start : start + size].reshape(lines, -1, 3) for start, size, lines in spans]

    def fingerprint(self) -> str:
        return f"{self.source.fingerprint()} predecoded {self.key} {self.short_side}"

    def cache_identity(self) -> Any:
        files = self.source.cache_identity()
        return None if files is None else ["predecode-v1", files, self.key, self.short_side]

    def __str__(self) -> str:
        return f"{self.source}.predecode({self.key!r})"


def with_handles(source: Source, key: str) -> Source | None:
    """Returns `source` with a `photos.HANDLE` in place of each image, if all are predecoded."""
    if isinstance(source, Predecoded):
        ours = source.key == key and key in source.spec
        return source.with_spec({**source.spec, key: _FILE}) if ours else None
    if not isinstance(source, (Selection, Mixture)):
        return None
    children: list[Any] = [with_handles(child, key) for child in source.children]
    return None if None in children else source.over(*children)
