"""Which positions of a dense batch in NumPy are padding."""

from __future__ import annotations

import numpy as np

from tfinputs.spec import Arrays, Spec, length_key


def padding_of(name: str, batch: Arrays, spec: Spec) -> np.ndarray:
    """Returns where `batch[name]` lies beyond its rows' lengths. `spec` says which axes vary."""
    padding = np.zeros(batch[name].shape, bool)
    if length_key(name) in batch and padding.ndim > 1:
        shape = spec[name].shape if name in spec else ()
        axes = [axis for axis, size in enumerate(shape, 1) if size is None] or [1]
        lengths = batch[length_key(name)].reshape(len(padding), -1)
        for axis, ends in zip(axes, lengths.T, strict=False):
            np.moveaxis(padding, axis, 1)[np.arange(padding.shape[axis]) >= ends[:, None]] = True
    return padding
