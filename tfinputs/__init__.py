"""Fast, exact input functions from HDF5, TFRecord, TFDS and Tensor2Tensor data.

The public interface is what `__all__` lists: here, in `tfinputs.ops`, in `tfinputs.hashing` and in
the modules of `tfinputs.recipes`. Everything else may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfinputs import hashing, ops, recipes
    from tfinputs.buckets import Buckets
    from tfinputs.config import load_config
    from tfinputs.conversion.convert import convert
    from tfinputs.detect import open
    from tfinputs.errors import ConfigError, DamageError, DataError, Error
    from tfinputs.input_fn import InputFn
    from tfinputs.order import Blocks
    from tfinputs.resources import Resources
    from tfinputs.resume import ResumeState
    from tfinputs.sources.arrays import Arrays
    from tfinputs.sources.base import Origin, Parts, Source, Traits
    from tfinputs.sources.hdf5.source import HDF5
    from tfinputs.sources.mixture import Mixture
    from tfinputs.sources.python import Generator, Indexable
    from tfinputs.sources.t2t.source import T2T
    from tfinputs.sources.tfds.source import TFDS
    from tfinputs.sources.tfrecord.source import TFRecords
    from tfinputs.sources.wrapper import Derived
    from tfinputs.spec import Feature

__version__ = "0.1.0"

__all__ = [
    "HDF5",
    "T2T",
    "TFDS",
    "Arrays",
    "Blocks",
    "Buckets",
    "ConfigError",
    "DamageError",
    "DataError",
    "Derived",
    "Error",
    "Feature",
    "Generator",
    "Indexable",
    "InputFn",
    "Mixture",
    "Origin",
    "Parts",
    "Resources",
    "ResumeState",
    "Source",
    "TFRecords",
    "Traits",
    "convert",
    "hashing",
    "load_config",
    "open",
    "ops",
    "recipes",
]

# Imported on first use, so that a command starts without the formats that it does not read.
_HOMES = {
    "Arrays": "sources.arrays",
    "Blocks": "order",
    "Buckets": "buckets",
    "ConfigError": "errors",
    "DamageError": "errors",
    "DataError": "errors",
    "Error": "errors",
    "Feature": "spec",
    "Generator": "sources.python",
    "HDF5": "sources.hdf5.source",
    "Indexable": "sources.python",
    "InputFn": "input_fn",
    "Mixture": "sources.mixture",
    "Resources": "resources",
    "ResumeState": "resume",
    "Source": "sources.base",
    "T2T": "sources.t2t.source",
    "TFDS": "sources.tfds.source",
    "TFRecords": "sources.tfrecord.source",
    "Derived": "sources.wrapper",
    "Origin": "sources.base",
    "Parts": "sources.base",
    "Traits": "sources.base",
    "convert": "conversion.convert",
    "load_config": "config",
    "open": "detect",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tfinputs' has no attribute {name!r}")
    if name not in _HOMES:
        return importlib.import_module(f"tfinputs.{name}")
    globals()[name] = getattr(importlib.import_module(f"tfinputs.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
