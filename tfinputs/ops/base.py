"""What an op is, the base classes of our own, and what takes their place in evaluation."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from tfinputs._tf import tf
from tfinputs.errors import ConfigError, check_int, choices
from tfinputs.spec import Batch, as_dtype

T = TypeVar("T")

# Limits on arguments. Beyond them, a mistyped size would take all memory before it failed.
MOST_VALUES = 2**28  # That an op makes for one example: 1 GiB of float32, or 16,384 x 16,384.
MOST_AXES = 32
_DEEPEST = 8  # Levels of lists, dicts or ops within an op.

# A field that is annotated with one of these, or with `bool` or `float`, is checked for its op.
Key = str  # A feature's name.
Keys = str | Sequence[str]  # One or more. A field that has a default may have none.
Size = int | Sequence[int]  # Height and width, or one number for both.
Axes = int | Sequence[int]  # Of an example; they may count from the end.
Plane = Sequence[int]  # The two axes of height and width.
Probability = float
Range = Sequence[float]  # The lowest and the highest value. Its default is BYTES.


class Assumed(tuple[int, int]):
    """The type of a range that the user did not give.

    None would not do as the default: resume states hold that default to be (0, 255).
    """


BYTES: Range = Assumed((0, 255))


class Op(Protocol):
    """A step of a pipeline, in TensorFlow, on a whole batch.

    A row of the result must depend only on that row and its seed, or it would change with the
    number of hosts. An op may also define `for_evaluation()`, which returns the op that takes its
    place outside training.
    """

    def __call__(self, batch: dict[str, tf.Tensor], seeds: tf.Tensor, /) -> dict[str, tf.Tensor]:
        """Returns the new features. `seeds` holds one int64 for each row, for this op alone."""
        ...


def unconverted(function: T) -> T:
    """Marks a function or class so that AutoGraph, which is slow, leaves it as it is."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


@unconverted
class BuiltIn:
    """The base of our own ops, which are frozen dataclasses with `repr=False`."""

    _random = False  # If not, no seeds are worked out for it.
    _row_wise = True  # Whether a row's result is sure not to depend on the others in its batch.

    def __post_init__(self) -> None:
        # This comes first, as Python cannot even print what is nested too deeply.
        level: list[Any] = [self]
        for _ in range(_DEEPEST + 1):
            level = [part for value in level for part in _parts(value)]
        if level:
            raise ConfigError(
                f"The arguments of {type(self).__name__} are nested beyond the limit of {_DEEPEST} "
                "levels. Give flatter ones."
            )
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value, kind = getattr(self, field.name), str(field.type).removesuffix(" | None")
            if value is not None or kind == field.type:
                self._set(**{field.name: self._checked(field, kind, value)})
        self._check_arguments()

    def _checked(self, field: dataclasses.Field[Any], kind: str, value: Any) -> Any:
        """Returns a field's value in the one form in which resume states compare it."""
        match kind:
            case "Key":
                return self._name(value)
            case "Keys":
                names = tuple(map(self._name, _items(value)))
                if len(set(names)) < max(len(names), field.default != ()):
                    raise self._refuse("give a feature's name, or a list that has each name once.")
                return names
            case "Size":
                return self._size(field.name, value)
            case "Axes" | "Plane":
                value = self._ints(field.name, value, least=-MOST_AXES)
                if not value or (kind == "Plane" and len(value) != 2):
                    raise self._refuse(f"give {'two' if kind == 'Plane' else 'one or more'} axes.")
            case "float":
                return self._number(field.name, value)
            case "Probability":
                if not 0 <= (value := self._number(field.name, value)) <= 1:
                    raise self._refuse(f"{field.name} is a probability; give a value from 0 to 1.")
            case "Range" if not isinstance(value, Assumed):
                if (value := self._interval(field.name, value))[0] == value[1]:
                    raise self._refuse(f"{field.name} is empty; give it two different ends.")
            case "bool" if not isinstance(value, bool):
                raise self._refuse(f"give True or False for {field.name}.")
        return value

    def __repr__(self) -> str:
        fields = sorted(dataclasses.fields(self), key=lambda f: f.kw_only is True)  # type: ignore[arg-type]
        shown = {f.name: repr(getattr(self, f.name)) for f in fields}
        given = [f"{f.name}={shown[f.name]}" for f in fields if shown[f.name] != repr(f.default)]
        return f"{type(self).__name__}({', '.join(given)})"

    def _check_arguments(self) -> None:
        """Checks what the annotations do not say, and gives each field one form."""

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        raise NotImplementedError

    def _fusable(self, batch: Batch) -> Sequence[str]:
        """Returns the features that it reads and writes, if XLA may compile it for `batch`.

        Not if it checks values, as XLA drops assertions, nor if its arithmetic could be rounded
        differently for another batch size.
        """
        return ()

    def _passes(self, value: tf.Tensor) -> int:
        """Returns about how many plain passes over `value` it costs when it is not compiled."""
        return 1

    def _draw(self, seeds: tf.Tensor) -> Any:
        """Returns what `_apply` needs of the seeds. This part is never compiled."""
        return seeds

    def _apply(self, batch: Batch, drawn: Any) -> Batch:
        return self(batch, drawn)

    def _refuse(self, problem: str) -> ConfigError:
        return ConfigError(f"{self!r}: {problem}")

    def _set(self, **fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _name(self, value: Any) -> str:
        if not isinstance(value, str) or not value:
            raise self._refuse(f"{value!r} is not the name of a feature; give a string.")
        return value

    def _int(self, field: str, value: Any, *, least: int = 1, most: int = MOST_VALUES) -> int:
        return check_int(f"{self!r}: {field}", value, least=least, most=most)

    def _ints(
        self, field: str, value: Any, *, least: int = 1, most: int = MOST_VALUES
    ) -> tuple[int, ...]:
        """Returns one int for each axis. `most` limits each of them, and their product."""
        name = f"{type(self).__name__}: the number of axes in {field}"
        check_int(name, len(_items(value)), least=0, most=MOST_AXES)
        ints = tuple(self._int(field, item, least=least, most=most) for item in _items(value))
        self._int(f"the product of {field}", abs(math.prod(ints)), least=0, most=most)
        return ints

    def _number(self, field: str, value: Any, least: float = -math.inf) -> float:
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        finite = real and (abs(value) < 2**1023 if isinstance(value, int) else math.isfinite(value))
        if not finite or value < least:
            bound = f" of at least {least}" if least > -math.inf else ""
            raise self._refuse(f"{field} is {value!r}; give a finite number{bound}.")
        return float(value)

    def _interval(self, field: str, value: Any) -> tuple[float, float]:
        ends = [self._number(field, end) for end in _items(value)]
        if len(ends) != 2 or ends[0] > ends[1]:
            raise self._refuse(f"{field} is {value!r}; give two numbers, the lower first.")
        return ends[0], ends[1]

    def _size(self, field: str, value: Any) -> tuple[int, int]:
        sides = self._ints(field, value)
        if len(sides) not in (1, 2):
            raise self._refuse(f"{field} is {value!r}; give (height, width), or one for both.")
        self._int(f"the number of pixels in {field}", sides[0] * sides[-1])
        return sides[0], sides[-1]

    def _choice(self, field: str, *known: Any) -> None:
        if getattr(self, field) not in (None, *known):
            raise self._refuse(f"{field} must be {' or '.join(map(repr, known))}.")

    def _shape(self, value: Any) -> tuple[int, ...]:
        """Returns a shape in which one axis may be left open, as -1."""
        sizes = [-1 if size is None else size for size in _items(value)]
        shape = self._ints("shape", sizes, least=-1, most=2**31 - 1)  # TensorFlow counts in int32.
        if shape.count(-1) > 1 or 0 in shape:
            raise self._refuse("give a shape of positive sizes, of which one may be -1.")
        return shape

    def _dtype(self, value: Any) -> str:
        dtype = as_dtype(value)
        if value is None or not (dtype.kind in "biufc" or dtype.name == "bfloat16"):
            raise self._refuse("give a dtype of numbers, such as 'uint8' or 'float32'.")
        return dtype.name

    def _get(self, batch: Batch, key: str) -> tf.Tensor:
        if key not in batch:
            raise self._refuse(f"the batch has no feature {key!r}. {choices(key, batch)}")
        return batch[key]

    def _ranked(self, batch: Batch, key: str) -> tf.Tensor:
        value = self._get(batch, key)
        if value.shape.rank is None:
            raise self._refuse(f"the rank of {key!r} is unknown. Call tf.ensure_shape on it first.")
        return value

    def _numeric(self, batch: Batch, key: str) -> tf.Tensor:
        value = self._ranked(batch, key)
        if value.dtype == tf.string:
            raise self._refuse(
                f"{key!r} holds strings. Decode bytes first, with ops.DecodeRaw or ops.DecodeImage."
                " Turn class names or words into numbers with a lookup table "
                "(tf.lookup.StaticHashTable) in ops.Apply, or with source.map."
            )
        if value.dtype.is_complex:
            raise self._refuse(f"{key!r} is complex. Take its parts first, with ops.Apply.")
        return value


@dataclasses.dataclass(frozen=True, repr=False)
class OfKey(BuiltIn):
    """An op whose first argument is the one feature that it works on."""

    key: Key


@dataclasses.dataclass(frozen=True, repr=False)
class ToSize(BuiltIn):
    """An op that gives the images `keys` one `size`.

    `axes` are an example's axes of height and width, where its shape does not show them.
    """

    keys: Keys
    size: Size
    axes: Plane | None = dataclasses.field(default=None, kw_only=True)


class Augmentation(BuiltIn):
    """A random op. Outside training it does nothing, or only its `_evaluated(batch)`."""

    _random = True

    def for_evaluation(self) -> Op:
        return _Evaluated(self) if hasattr(self, "_evaluated") else Nothing()


@dataclasses.dataclass(frozen=True, repr=False)
class Nothing(BuiltIn):
    """Holds the place of an op that has no work to do, so that later ops keep their seeds."""

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        return batch


@dataclasses.dataclass(frozen=True, repr=False)
class _Evaluated(BuiltIn):
    op: Any

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        return self.op._evaluated(batch)


@dataclasses.dataclass(frozen=True, repr=False)
class TrainingOnly(BuiltIn):
    """Applies `op` in training, with the draws that it would have in this place, and else not."""

    op: Op

    def _check_arguments(self) -> None:
        if not callable(self.op) or isinstance(self.op, type):
            raise self._refuse("give an op, such as ops.AddNoise('x', 0.1) or ops.Apply(fn).")

    @property
    def _row_wise(self) -> bool:  # type: ignore[override]
        return isinstance(self.op, BuiltIn) and self.op._row_wise

    def for_evaluation(self) -> Op:
        return Nothing()

    def __call__(self, batch: Batch, seeds: tf.Tensor) -> Batch:
        return self.op(batch, seeds)


def _parts(value: Any) -> Iterable[Any]:
    value = vars(value) if isinstance(value, BuiltIn) else value
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, (list, tuple)) else ()


def _items(value: Any) -> Sequence[Any]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return value if isinstance(value, (list, tuple)) else [value]
