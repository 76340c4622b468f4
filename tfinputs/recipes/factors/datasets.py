"""The datasets, and their names in disentanglement_lib."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import RandomState

from tfinputs import Resources, Traits, hashing
from tfinputs.recipes.factors import layouts
from tfinputs.recipes.factors.ground_truth import GroundTruthData
from tfinputs.recipes.factors.views import LazyImages
from tfinputs.recipes.toolkit import Computed, Path, check_choice

# Gives numbers in [0, 1) of a shape, for each image.
Draw = Callable[[tuple[int, ...]], np.ndarray]


class DSprites(GroundTruthData):
    """dSprites, from its HDF5 or .npz file: white shapes on black, with one channel."""

    _open = staticmethod(layouts.dsprites)
    _WHITE = 1
    _USUAL_FILE = "dsprites/dsprites_ndarray_co1sh3sc6or40x32y32_64x64.npz"


class Shapes3D(GroundTruthData):
    """3D Shapes. A class is the rank of a value in its column of `labels`."""

    _open = staticmethod(layouts.shapes3d)
    _WHITE = 255
    _USUAL_FILE = (
        "3dshapes/look-at-object-room_floor-hueXwall-hueXobj-hueXobj-sizeXobj-shapeXview-azi.npz"
    )

    factor_sizes = GroundTruthData.full_factor_sizes  # A list here, as in the original.

    @property
    def images(self) -> LazyImages:
        """All images by row, as float32 from 0 to 1, read as they are indexed."""
        return LazyImages(super().images.shape, np.dtype(np.float32), self._scaled)

    def _scaled(self, indices: np.ndarray) -> np.ndarray:
        return self._images(indices) / np.float32(self._WHITE)


class _Painted(Computed, DSprites):
    """dSprites in three channels, painted at random at each visit."""

    @abc.abstractmethod
    def _paint(self, sprites: np.ndarray, draw: Draw) -> np.ndarray: ...

    @property
    def observation_shape(self) -> list[int]:
        return [*super().observation_shape[:2], 3]

    def sample_observations_from_factors(
        self, factors: Any, random_state: RandomState
    ) -> np.ndarray:
        sprites = super().sample_observations_from_factors(factors, random_state)
        return self._paint(sprites, lambda shape: random_state.uniform(size=(len(sprites), *shape)))

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> dict[str, np.ndarray]:
        def draw(shape: tuple[int, ...]) -> np.ndarray:
            numbers = np.arange(np.prod(shape))
            # A few rows at a time, so that the hash's temporaries stay in a core's cache.
            groups = np.array_split(seeds, len(seeds) * len(numbers) // 2**15 + 1)
            parts = [
                hashing.uniform(group[:, None], numbers).astype(np.float32) for group in groups
            ]
            return np.concatenate(parts).reshape(len(seeds), *shape)

        batch = super().read(indices, seeds)
        return {**batch, "image": self._paint(batch["image"], draw)}

    @property
    def traits(self) -> Traits:
        return Traits(resources=self.resources)


class ColorDSprites(_Painted):
    """dSprites times a colour: for each image and channel, a uniform number from 0.5 to 1."""

    def _paint(self, sprites: np.ndarray, draw: Draw) -> np.ndarray:
        colours = (0.5 + 0.5 * draw((3,))).astype(np.float32)
        # By channel: broadcasting over a last axis of three is several times slower.
        return np.stack([sprites[..., 0] * channel[:, None, None] for channel in colours.T], axis=3)


class NoisyDSprites(_Painted):
    """dSprites plus uniform noise from 0 to 1 in each pixel and channel, capped at 1."""

    def _paint(self, sprites: np.ndarray, draw: Draw) -> np.ndarray:
        noisy = draw(tuple(self.observation_shape)).astype(np.float32, copy=False)
        noisy += np.repeat(sprites, 3, axis=3)
        return np.minimum(noisy, 1, out=noisy)


_NAMED: dict[str, tuple[Callable[..., GroundTruthData], tuple[int, ...] | None]] = {
    "dsprites_full": (DSprites, (1, 2, 3, 4, 5)),
    "dsprites_noshape": (DSprites, (2, 3, 4, 5)),
    "color_dsprites": (ColorDSprites, (1, 2, 3, 4, 5)),
    "noisy_dsprites": (NoisyDSprites, (1, 2, 3, 4, 5)),
    "shapes3d": (Shapes3D, None),
}


def get_named_ground_truth_data(
    name: str, path: Path | None = None, *, resources: Resources | None = None
) -> GroundTruthData:
    """Returns the dataset that disentanglement_lib calls `name`, read from `path`."""
    check_choice("name", name, _NAMED)
    kind, exposed = _NAMED[name]
    return kind(path, exposed, resources=resources or Resources())
