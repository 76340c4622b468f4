"""Fast, exact input functions from HDF5, TFRecord, TFDS, images, text and tables.

The public interface is what `__all__` lists: here, in `tfinputs.ops`, in `tfinputs.hashing` and in
the modules of `tfinputs.recipes`. Everything else may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tfinputs.sources import formats as _formats

if TYPE_CHECKING:  # Only for type checkers and editors, which cannot follow `__getattr__`.
    from tfinputs import hashing as hashing
    from tfinputs import ops as ops
    from tfinputs import recipes as recipes
    from tfinputs.buckets import Buckets as Buckets
    from tfinputs.config import load_config as load_config
    from tfinputs.conversion.convert import convert as convert
    from tfinputs.detect import open as open
    from tfinputs.errors import ConfigError as ConfigError
    from tfinputs.errors import DamageError as DamageError
    from tfinputs.errors import DataError as DataError
    from tfinputs.errors import Error as Error
    from tfinputs.input_fn import InputFn as InputFn
    from tfinputs.order import Blocks as Blocks
    from tfinputs.resources import Resources as Resources
    from tfinputs.resume import ResumeState as ResumeState
    from tfinputs.sources.arrays import Arrays as Arrays
    from tfinputs.sources.base import Origin as Origin
    from tfinputs.sources.base import Source as Source
    from tfinputs.sources.base import Traits as Traits
    from tfinputs.sources.hdf5.source import HDF5 as HDF5
    from tfinputs.sources.images.source import ImageFolder as ImageFolder
    from tfinputs.sources.indexing import index as index
    from tfinputs.sources.json_lines.source import JSONLines as JSONLines
    from tfinputs.sources.mixture import Mixture as Mixture
    from tfinputs.sources.parts import PartTable as PartTable
    from tfinputs.sources.python import Generator as Generator
    from tfinputs.sources.python import Indexable as Indexable
    from tfinputs.sources.stream_parts import Parts as Parts
    from tfinputs.sources.t2t.source import T2T as T2T
    from tfinputs.sources.tabular.source import Table as Table
    from tfinputs.sources.text.source import Lines as Lines
    from tfinputs.sources.tfds.source import TFDS as TFDS
    from tfinputs.sources.tfrecord.source import TFRecords as TFRecords
    from tfinputs.sources.tokens.source import Tokens as Tokens
    from tfinputs.sources.wrapper import Derived as Derived
    from tfinputs.spec import Feature as Feature
    from tfinputs.storage.index import Index as Index
    from tfinputs.timing import bench as bench

__version__ = "0.1.0"

# Where each name is defined, but for those of the table of formats. All are imported on first use.
_NAMES = {
    "buckets": ["Buckets"],
    "config": ["load_config"],
    "conversion.convert": ["convert"],
    "detect": ["open"],
    "errors": ["ConfigError", "DamageError", "DataError", "Error"],
    "input_fn": ["InputFn"],
    "order": ["Blocks"],
    "resources": ["Resources"],
    "resume": ["ResumeState"],
    "sources.base": ["Origin", "Source", "Traits"],
    "sources.indexing": ["index"],
    "sources.mixture": ["Mixture"],
    "sources.parts": ["PartTable"],
    "sources.python": ["Generator", "Indexable"],
    "sources.stream_parts": ["Parts"],
    "sources.wrapper": ["Derived"],
    "spec": ["Feature"],
    "storage.index": ["Index"],
    "timing": ["bench"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
_MODULES = ("hashing", "ops", "recipes")

__all__ = sorted([*_HOMES, *_MODULES, *_formats.FORMATS])


def __getattr__(name: str) -> Any:
    if name in _formats.FORMATS:
        return _formats.source_class(name)
    if name in _MODULES:
        return importlib.import_module(f"tfinputs.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tfinputs' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"tfinputs.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
