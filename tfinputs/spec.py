"""What a feature looks like: its shape and dtype, and the name of its lengths if it varies."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfinputs.errors import ConfigError, check_choice, check_int, choices

MASK = "_mask"
STRING = np.dtype(object)  # Strings are `bytes` in arrays of objects, as TensorFlow gives them.

Arrays = dict[str, np.ndarray]
Batch = dict[str, Any]  # Of tf.Tensor.


@dataclasses.dataclass(frozen=True, init=False)
class Feature:
    """The shape and NumPy dtype of one example's feature. None marks an axis that varies.

    `encoding` is for a `TFRecords` schema, where it says that the stored bytes are the array's
    memory ("raw") or a JPEG or PNG ("image"). `missing` marks a varying number that an example
    may lack: in a batch, a row of length 0 holds it in place of zeros. `default` is instead the
    value of a feature of fixed shape wherever a record or a table lacks it.
    """

    shape: tuple[int | None, ...]
    dtype: np.dtype
    encoding: str | None = None
    missing: float | None = dataclasses.field(default=None, compare=False)
    default: Any = dataclasses.field(default=None, compare=False)

    def __init__(
        self,
        shape: Sequence[int | None],
        dtype: Any,
        *,
        encoding: str | None = None,
        missing: float | None = None,
        default: Any = None,
    ) -> None:
        if not isinstance(shape, Sequence) or isinstance(shape, str):
            raise ConfigError(f"A feature's shape is {shape!r}; give a tuple, () for a scalar.")
        sizes = tuple(
            None if size in (None, -1) else check_int(f"An axis of {shape}", size, least=0)
            for size in shape
        )
        if encoding is not None:
            check_choice("A feature's encoding", encoding, ("raw", "image"))
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", as_dtype(dtype))
        object.__setattr__(self, "encoding", encoding)
        object.__setattr__(self, "missing", missing)
        object.__setattr__(self, "default", None if default is None else self._checked(default))

    def _checked(self, default: Any) -> Any:
        """Returns `default` as plain data, or raises unless it is a value of this feature."""
        given = np.asarray(default)
        if None in self.shape or self.encoding:
            fault = "only a feature of fixed shape without an encoding has one"
        elif given.shape not in ((), self.shape):
            fault = "it must be one value, or have that shape"
        elif given.dtype.kind not in ("SU" if self.dtype == STRING else "biuf") or (
            self.dtype.kind in "biu" and not _is_exact(given, self.dtype)
        ):
            fault = "it must be a value of that dtype"
        else:
            return given.tolist()
        shown = Feature(self.shape, self.dtype, encoding=self.encoding)
        raise ConfigError(f"{shown!r} has the default {default!r:.80}, but {fault}.")

    def defaults(self, rows: int) -> np.ndarray:
        """Returns a batch of `rows` examples that all hold the default."""
        value = np.asarray(self.default)
        value = np.char.encode(value, "utf-8") if value.dtype.kind == "U" else value
        return np.broadcast_to(value, (rows, *self.shape)).astype(self.dtype)  # type: ignore[arg-type]

    @property
    def nbytes(self) -> int | None:
        """The bytes of one example, or None if that varies, as it does for strings."""
        if None in self.shape or self.dtype == STRING:
            return None
        return math.prod(size or 0 for size in self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        encoding = f", encoding={self.encoding!r}" if self.encoding else ""
        default = "" if self.default is None else f", default={self.default!r}"
        return f"Feature({self.shape}, {dtype_name(self.dtype)!r}{encoding}{default})"


def _is_exact(values: np.ndarray, dtype: np.dtype) -> bool:
    with np.errstate(invalid="ignore"):
        return values.astype(dtype).tolist() == values.tolist()


Spec = dict[str, Feature]


def as_dtype(dtype: Any) -> np.dtype:
    """Returns a native-order NumPy dtype for a name, a NumPy dtype or a TensorFlow dtype."""
    dtype = getattr(dtype, "as_numpy_dtype", dtype)
    if isinstance(dtype, str) and dtype == "string":
        return STRING
    if isinstance(dtype, str) and dtype == "bfloat16":
        import ml_dtypes  # Comes with TensorFlow.

        return np.dtype(ml_dtypes.bfloat16)
    try:
        found = np.dtype(dtype)
    except TypeError:
        known = ["bool", "string", "uint8", "int32", "int64", "bfloat16", "float32", "float64"]
        raise ConfigError(f"{dtype!r} is not a dtype. {choices(str(dtype), known)}") from None
    if found.kind in "SUOT":
        return STRING
    return np.dtype(found.name) if found.kind in "biufc" else found


def dtype_name(dtype: np.dtype) -> str:
    return "string" if dtype == STRING else dtype.name


def length_key(name: str) -> str:
    """Returns the name of the feature that holds the real sizes of the padded feature `name`."""
    return f"_length_{name}"


def valid_key(name: str) -> str:
    """Returns the name of the feature that marks the real steps of the padded window `name`."""
    return f"_valid_{name}"


def varying_axes(feature: Feature) -> list[int]:
    return [axis for axis, size in enumerate(feature.shape) if size is None]


def with_lengths(spec: Mapping[str, Feature]) -> Spec:
    """Returns the spec of a dense batch's rows: `spec` and the lengths of what varies.

    A length is an int32 scalar for one varying axis, and a vector for several.
    """
    dense = dict(spec)
    for name, feature in spec.items():
        if count := len(varying_axes(feature)):
            dense[length_key(name)] = Feature(() if count == 1 else (count,), np.int32)
    return dense


def row_bytes(spec: Mapping[str, Feature]) -> int | None:
    """Returns the bytes of one example, or None if that varies."""
    sizes = [feature.nbytes for feature in spec.values()]
    return None if None in sizes else sum(filter(None, sizes))


def check_name(name: object, owner: str) -> None:
    """Raises unless `name` may name a user's feature."""
    if not isinstance(name, str) or not name or name.removeprefix(valid_key("")).startswith("_"):
        raise ConfigError(
            f"{owner} has a feature named {name!r}. Names are non-empty strings, and those that "
            "start with '_' are reserved; give it another name."
        )
