"""Global `jax.Array`s, of which each process reads only the rows that its devices hold."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfinputs.errors import ConfigError, DataError
from tfinputs.spec import STRING


class Placement:
    """Which slices of each global batch this process reads for a `jax.sharding.Sharding`.

    Attributes:
        pieces: Into how many equal pieces the sharding cuts a batch's rows.
        count: Into how many equal slices they are cut for reading. It is the same in every process.
        indices: This process's slices. There are several if its devices hold rows that lie apart.
    """

    def __init__(self, sharding: Any) -> None:
        import jax

        if not isinstance(sharding, jax.sharding.Sharding):
            raise ConfigError(
                f"sharding is {sharding!r:.80}; give one such as "
                "jax.NamedSharding(mesh, jax.P('data'))."
            )
        self._sharding = sharding
        rows = len(sharding.device_set)  # Any sharding divides this many.
        held: dict[int, set[int]] = {}
        for device, (cut,) in self._for_rank(1).devices_indices_map((rows,)).items():
            held.setdefault(device.process_index, set()).update(range(rows)[cut])
        if jax.process_index() not in held:
            raise ConfigError("The sharding has no device of this process. Give one that has.")
        # Wherever a process's rows begin or end, a slice must too.
        edges = [edge for own in held.values() for edge in own ^ {row + 1 for row in own}]
        width = math.gcd(rows, *edges)
        self.pieces = rows // self._for_rank(1).shard_shape((rows,))[0]
        self.count = rows // width
        self.indices = sorted({row // width for row in held[jax.process_index()]})

    def _for_rank(self, rank: int) -> Any:
        """Returns the sharding without the axes that an array of this rank lacks."""
        import jax

        if not isinstance(self._sharding, jax.sharding.NamedSharding):
            return self._sharding
        return self._sharding.update(spec=jax.sharding.PartitionSpec(*self._sharding.spec[:rank]))

    def assemble(self, *slices: Any) -> Any:
        """Returns the global batch, given this process's slices of it in NumPy."""
        import jax

        def place(path: Any, *parts: np.ndarray) -> Any:
            name = getattr(path[-1], "key", "the label")
            own = {
                i: _representable(name, part) for i, part in zip(self.indices, parts, strict=True)
            }
            shape = (len(parts[0]) * self.count, *parts[0].shape[1:])
            return jax.make_array_from_callback(
                shape, self._for_rank(len(shape)), lambda cuts: _cut(own, shape[0], cuts)
            )

        return jax.tree_util.tree_map_with_path(place, *slices)


def _cut(slices: Mapping[int, np.ndarray], rows: int, cuts: Any) -> np.ndarray:
    """Returns one device's part of a global array of `rows` rows, from the slices that hold it."""
    size, (start, stop, _) = len(next(iter(slices.values()))), cuts[0].indices(rows)
    first, last = start // size, (stop - 1) // size
    parts = [slices[index] for index in range(first, last + 1)]
    held = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return held[(slice(start - first * size, stop - first * size), *cuts[1:])]


def _representable(name: str, values: np.ndarray) -> np.ndarray:
    """Returns `values` in JAX's dtype, which has 32 bits by default. JAX itself would wrap them."""
    import jax

    if values.dtype == STRING:
        raise ConfigError(
            f"The feature {name!r} is a string, which JAX cannot hold. Leave it out with "
            "ops.Select, or use InputFn.numpy."
        )
    if (dtype := jax.dtypes.canonicalize_dtype(values.dtype)) == values.dtype:
        return values
    with np.errstate(over="ignore"):
        narrow = values.astype(dtype)
    lost = narrow != values if dtype.kind in "iu" else np.isinf(narrow) != np.isinf(values)
    if lost.any():
        raise DataError(
            f"The feature {name!r} holds {values[lost][0]}, which does not fit JAX's {dtype}. Call "
            "jax.config.update('jax_enable_x64', True), or leave it out with ops.Select."
        )
    return narrow
