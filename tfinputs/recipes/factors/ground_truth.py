"""What all factor datasets share: a Source with disentanglement_lib's sampling methods."""

from __future__ import annotations

import dataclasses
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.random import RandomState

from tfinputs import (
    ConfigError,
    DataError,
    Derived,
    Feature,
    InputFn,
    Resources,
    Source,
    Traits,
    hashing,
    ops,
)
from tfinputs.recipes.factors.layouts import Layout
from tfinputs.recipes.factors.views import LazyImages, StateSpace
from tfinputs.recipes.toolkit import Path, check_choice, check_indices, check_int, one_file

_VALUE_TOLERANCE = 1e-3  # So that 0.3 finds 0.30000000000000004, and 3.222 finds 3.22215.


@dataclasses.dataclass(frozen=True, eq=False)
class GroundTruthData(Derived):
    """Images, one for each combination of factors, with the features image, factors and values.

    Attributes:
        path: An HDF5 or .npz file. Sizes and values are taken from it. None: the file that
            disentanglement_lib keeps in $DISENTANGLEMENT_LIB_DATA.
        latent_factor_indices: The factors that are exposed, in this order. None: all. The hidden
            ones still vary.
    """

    path: Path | None = None
    latent_factor_indices: Sequence[int] | None = None
    _: dataclasses.KW_ONLY
    resources: Resources = dataclasses.field(default_factory=Resources)

    _open: ClassVar[Callable[..., Layout]]  # Takes the file and the resources.
    _WHITE: ClassVar[int]  # The stored value that becomes 1.
    _USUAL_FILE: ClassVar[str]

    source: Source = dataclasses.field(init=False, repr=False)  # The stored images.
    _values: dict[str, np.ndarray] = dataclasses.field(init=False, repr=False)  # Of each class.
    _about: dict[str, Any] = dataclasses.field(init=False, repr=False)
    _sizes: tuple[int, ...] = dataclasses.field(init=False, repr=False)  # Of all factors.
    _exposed: list[int] = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        is_path = isinstance(self.path, (str, os.PathLike))
        if not is_path and self.latent_factor_indices is None:  # The original takes only those.
            vars(self).update(path=None, latent_factor_indices=self.path)
        if self.path is None:
            home = os.environ.get("DISENTANGLEMENT_LIB_DATA", ".")
            vars(self).update(path=os.path.join(home, self._USUAL_FILE))
        images, values, about = self._open(one_file(self.path or ""), self.resources)
        sizes = tuple(map(len, values.values()))
        given = self.latent_factor_indices
        exposed = np.arange(len(sizes)) if given is None else np.asarray(given)
        known = exposed.ndim == 1 and exposed.dtype.kind in "iu"
        if not known or not 0 < len(exposed) == len(set(exposed) & set(range(len(sizes)))):
            raise ConfigError(
                f"latent_factor_indices is {given!r}; give distinct numbers from 0 to "
                f"{len(sizes) - 1}, which stand for {list(values)}."
            )
        vars(self).update(source=images, _values=values, _about=about, _sizes=sizes)
        vars(self).update(_exposed=exposed.tolist(), latent_factor_indices=exposed.tolist())

    @property
    def metadata(self) -> Mapping[str, Any]:
        """All of the file's factors, hidden ones too. What the file does not say is None."""
        return {
            "latents_names": tuple(self._values),
            "latents_sizes": np.array(self._sizes),
            "latents_possible_values": {name: own.copy() for name, own in self._values.items()},
            **self._about,
        }

    @property
    def num_factors(self) -> int:
        return len(self._exposed)

    @property
    def factor_names(self) -> list[str]:
        return [list(self._values)[factor] for factor in self._exposed]

    @property
    def factors_num_values(self) -> list[int]:
        return [self._sizes[factor] for factor in self._exposed]

    @property
    def observation_shape(self) -> list[int]:
        shape: Any = self.source.spec["image"].shape
        return [*shape, 1][:3]

    data_shape = property(lambda self: self.observation_shape)
    full_factor_sizes = property(lambda self: list(self._sizes))
    factor_sizes = property(lambda self: np.array(self._sizes, np.int64))
    factor_bases = property(lambda self: len(self) / np.cumprod(self._sizes))
    num_total_factors = property(lambda self: len(self._sizes))

    @property
    def state_space(self) -> StateSpace:
        return StateSpace(self.factor_sizes, list(self._exposed))

    @property
    def images(self) -> LazyImages:
        """All images by row, read as they are indexed."""
        shape: Any = len(self), *self.source.spec["image"].shape
        return LazyImages(shape, np.dtype(np.uint8), self._images)

    def sample_factors(self, num: int, random_state: RandomState) -> np.ndarray:
        """Returns int64 [num, num_factors], each class drawn uniformly."""
        num = check_int("num", num, least=0)
        return self.state_space.sample_latent_factors(num, _checked(random_state))

    def sample_observations_from_factors(
        self, factors: Any, random_state: RandomState
    ) -> np.ndarray:
        """Returns float32 images from 0 to 1 with these factors; the hidden ones are drawn."""
        images = self._images(self.factors_to_index(factors, _checked(random_state)))
        return images / np.float32(self._WHITE)

    sample_observations_from_factors_no_color = sample_observations_from_factors

    def sample(self, num: int, random_state: RandomState) -> tuple[np.ndarray, np.ndarray]:
        """Returns random factors and their images."""
        factors = self.sample_factors(num, random_state)
        return factors, self.sample_observations_from_factors(factors, random_state)

    def sample_observations(self, num: int, random_state: RandomState) -> np.ndarray:
        """Returns random images."""
        return self.sample(num, random_state)[1]

    def factors_to_index(self, factors: Any, random_state: RandomState | None = None) -> np.ndarray:
        """Returns the row of each of [n, num_factors] classes. Hidden factors need drawing."""
        factors = self._checked_factors(factors)
        space = self.state_space
        if random_state is None:
            if varying := [f for f in space.observation_factor_indices if self._sizes[f] > 1]:
                raise ConfigError(
                    f"The factor {list(self._values)[varying[0]]!r} is hidden, so factors alone "
                    "name no row. Expose it, or give a random_state to draw it."
                )
            random_state = RandomState(0)  # Each hidden factor has only one class to draw.
        classes = space.sample_all_factors(factors, _checked(random_state))
        return np.asarray(np.ravel_multi_index(tuple(classes.T), self._sizes), np.int64)

    def index_to_factors(self, indices: Any) -> np.ndarray:
        """Returns the exposed classes of each row, as int64 [n, num_factors]."""
        classes = np.unravel_index(check_indices(self, indices), self._sizes)
        return np.stack([classes[factor] for factor in self._exposed], axis=1)

    def _checked_factors(self, factors: Any) -> np.ndarray:
        factors = np.asarray(factors)
        if factors.shape[1:] != (self.num_factors,) or factors.dtype.kind not in "iuf":
            raise ConfigError(
                f"factors is {factors.dtype} of shape {factors.shape}; give whole numbers of shape "
                f"(n, {self.num_factors}), with a column for each of {self.factor_names}."
            )
        sizes = self.factors_num_values
        valid = (factors >= 0) & (factors < sizes) & (factors == np.floor(factors))
        if not valid.all():
            row, column = np.argwhere(~valid)[0]
            raise ConfigError(
                f"Row {row} of factors gives {self.factor_names[column]!r} the class "
                f"{factors[row, column]}; its classes are the whole numbers 0 to "
                f"{sizes[column] - 1}."
            )
        return factors.astype(np.int64)

    def subset(
        self, *, values: Mapping[str, Any] | None = None, classes: Mapping[str, Any] | None = None
    ) -> Source:
        """Returns the examples whose factors, by name, have one of the given values or classes."""
        names = list(self._values)
        kept = [np.ones(size, bool) for size in self._sizes]
        for kind, chosen in (("value", values), ("class", classes)):
            if not isinstance(chosen, (Mapping, type(None))):
                raise ConfigError(
                    f"subset takes dicts such as {{'shape': [1, 2]}}, not {chosen!r}."
                )
            for name, wanted in (chosen or {}).items():
                check_choice("The factor", name, names)
                own = self._values[name]
                possible = own if kind == "value" else np.arange(len(own))
                kept[names.index(name)] &= _matching(possible, wanted, f"{name!r} has no {kind}")
        grid = np.ix_(*map(np.flatnonzero, kept))
        if not all(axis.size for axis in grid):
            raise ConfigError(f"No image has the values {values} and the classes {classes}.")
        return self.select(np.ravel(np.ravel_multi_index(grid, self._sizes)))

    def pairs(self, shared: str | Sequence[str] | None = None) -> Source:
        """Returns each image beside a random one that shares a factor with it.

        The factor is `shared`, or is drawn for each pair from several names or, for None, from
        the exposed factors that vary. All others are drawn independently, and may agree by chance.
        """
        names = self.factor_names
        if shared is None:
            shared = [name for name in names if len(self._values[name]) > 1]
        shared = [shared] if isinstance(shared, str) else shared
        if not isinstance(shared, Sequence) or not shared:
            raise ConfigError(f"shared is {shared!r}; name one or more of {names}.")
        for name in shared:
            check_choice("The shared factor", name, names)
        return _Pairs(self, self, tuple(map(names.index, shared)))

    def input_fn(self, **options: Any) -> InputFn:
        """Returns `InputFn(self, **options)`."""
        return InputFn(self, **options)

    @property
    def spec(self) -> dict[str, Feature]:
        return {
            "image": Feature(self.observation_shape, np.float32),
            "factors": Feature((self.num_factors,), np.int64),
            "values": Feature((self.num_factors,), np.float64),
        }

    @property
    def stored_spec(self) -> dict[str, Feature]:
        return {**self.spec, "image": Feature(self.observation_shape, np.uint8)}

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> dict[str, np.ndarray]:
        factors = self.index_to_factors(indices)
        columns = zip(self.factor_names, factors.T, strict=True)
        values = np.stack([self._values[name][classes] for name, classes in columns], axis=1)
        return {"image": self._images(indices), "factors": factors, "values": values}

    def decode(self, batch: dict[str, Any]) -> dict[str, Any]:
        return ops.Rescale("image", 0.0, 1.0, (0, self._WHITE))(batch, None)

    def _images(self, indices: np.ndarray) -> np.ndarray:
        """Returns stored images with a channel axis."""
        images = self.source.read(indices, np.zeros_like(indices))["image"]
        if self._WHITE < 255 and images.max(initial=0) > self._WHITE:
            raise DataError(
                f"Image {indices[images.reshape(len(images), -1).max(axis=1).argmax()]:,} of "
                f"{self.path} holds {images.max()}, but sprites hold only 0 and 1. Check the file."
            )
        return images if images.ndim == 4 else images[..., None]

    def __str__(self) -> str:
        return f"{type(self).__name__}({self.path})"

    @property
    def traits(self) -> Traits:
        return self.source.traits

    def numberings(self) -> dict[str, Any]:
        values = self._values
        return {"factors": [(name, values[name].round(3).tolist()) for name in self.factor_names]}


def _checked(random_state: Any) -> Any:
    if not hasattr(random_state, "randint"):
        raise ConfigError(f"random_state is {random_state!r}; give np.random.RandomState(seed).")
    return random_state


def _matching(possible: np.ndarray, wanted: Any, complaint: str) -> np.ndarray:
    """Returns which of `possible` are nearest to `wanted`: one number, or several."""
    matches = np.zeros(len(possible), bool)
    for number in wanted if np.iterable(wanted) and not isinstance(wanted, str) else [wanted]:
        distances = np.abs(
            possible - (float(number) if isinstance(number, numbers.Real) else np.nan)
        )
        if not distances.min() <= _VALUE_TOLERANCE:
            raise ConfigError(f"{complaint} {number!r}. It has {possible.round(4).tolist()}.")
        matches |= distances == distances.min()
    return matches


@dataclasses.dataclass(frozen=True, eq=False)
class _Pairs(Derived):
    """Row i of `source`, and as `other_*` a row that shares the exposed factor `shared_factor`.

    Attributes:
        data: The dataset itself. Partners are read from it, since `source` may become a cache of
            blocks, which would fetch a whole block for each.
        partners: For one side of a partition, the rows that may be drawn. For each of `shared`,
            it holds them sorted by that factor's class, and where each class starts among them.
    """

    data: GroundTruthData
    shared: tuple[int, ...]
    partners: Mapping[int, tuple[np.ndarray, np.ndarray]] | None = dataclasses.field(
        default=None, repr=False
    )

    @property
    def metadata(self) -> Mapping[str, Any]:
        return {**self.data.metadata, "class_names": {"shared_factor": self.data.factor_names}}

    @property
    def spec(self) -> dict[str, Feature]:
        return _both(self.data.spec, self.data.spec, Feature((), np.int64))

    @property
    def stored_spec(self) -> dict[str, Feature]:
        return _both(self.data.stored_spec, self.data.stored_spec, Feature((), np.int64))

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> dict[str, np.ndarray]:
        data = self.data
        first = self.source.read(indices, hashing.fold(seeds, 0))
        shared = np.array(self.shared)[hashing.randint(seeds, len(self.shared), 1)]
        classes = first["factors"][np.arange(len(indices)), shared]
        if self.partners is None:
            others = np.array(np.unravel_index(hashing.randint(seeds, len(data), 2), data._sizes))
            others[np.array(data._exposed)[shared], np.arange(len(indices))] = classes
            partners = np.asarray(np.ravel_multi_index(tuple(others), data._sizes))
        else:
            # A row outside the side may find no partner in it, and then is its own.
            partners = np.array(indices)
            for factor, (rows, starts) in self.partners.items():
                these = np.flatnonzero(shared == factor)
                these = these[np.diff(starts)[classes[these]] > 0]
                low, high = starts[classes[these]], starts[classes[these] + 1]
                partners[these] = rows[low + hashing.randint(seeds[these], high - low, 2)]
        return _both(first, data.read(partners, hashing.fold(seeds, 3)), shared)

    def confined_to(self, indices: np.ndarray) -> Source:
        rows, partners = np.unique(indices), {}
        classes = self.data.index_to_factors(rows)
        for factor in self.shared:
            counts = np.bincount(classes[:, factor], minlength=self.data.factors_num_values[factor])
            by_class = rows[np.argsort(classes[:, factor], kind="stable")]
            partners[factor] = by_class, np.cumsum([0, *counts])
        return dataclasses.replace(self, partners=partners)

    def decode(self, batch: dict[str, Any]) -> dict[str, Any]:
        first, second = (
            self.data.decode({name: batch[prefix + name] for name in self.data.stored_spec})
            for prefix in ("", "other_")
        )
        return _both(first, second, batch["shared_factor"])

    def __str__(self) -> str:
        return f"pairs of {self.data}"


def _both(first: Mapping[str, Any], second: Mapping[str, Any], shared: Any) -> dict[str, Any]:
    others = {f"other_{name}": value for name, value in second.items()}
    return {**first, **others, "shared_factor": shared}
