"""Finds which axis of MATLAB's arrays is the examples.

MATLAB stores its axes reversed. A table with a row for each example therefore has the examples on
its last stored axis, and a stack of images, height x width x N, has them on its first.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from tfinputs.errors import ConfigError


def check_axes(file: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raises if the stored `shapes` suggest that some have the examples on their last axis."""
    largest = max(shapes.values(), key=math.prod)
    first, last = largest[0], largest[-1]

    def having(size: int) -> int:
        return sum(size in (shape[0], shape[-1]) for shape in shapes.values())

    # Where the other arrays do not tell, there are usually more examples than values on an axis.
    is_tall = last > first if len(largest) < 3 else last > 2 * max(largest[:-1])
    rows = last if (having(last), is_tall) > (having(first), False) else first
    turned = [path for path, shape in shapes.items() if shape[-1] == rows != shape[0]]
    if not turned or rows == 1:
        return
    turned += [path for path, shape in shapes.items() if shape == (rows, rows)]
    sizes = ", ".join(f"{p!r} is {' x '.join(map(str, shapes[p][::-1]))}" for p in turned[:6])
    argument = True if len(turned) == len(shapes) else turned
    raise ConfigError(
        f"In the MATLAB file {file}, {sizes}. MATLAB stores its axes reversed, so if these are "
        f"{rows:,} examples, they lie on the last axis. Pass transpose={argument} to read "
        "MATLAB's rows as the examples, or transpose=False for its last axis."
    )
