"""Fast, exact input functions from HDF5, TFRecord, TFDS and Tensor2Tensor data.

The names listed here, in `tfinputs.ops` and in the modules of `tfinputs.recipes` are the public
interface. Everything else may change.
"""

from tfinputs.errors import ConfigError, DamageError, DataError, Error
from tfinputs.resources import Resources
from tfinputs.sources.base import Source
from tfinputs.spec import Feature

__version__ = "0.1.0"

__all__ = [
    "ConfigError",
    "DamageError",
    "DataError",
    "Error",
    "Feature",
    "Resources",
    "Source",
]
