"""Paths as users write them: with `~`, with `file://`, or with the scheme of a remote store."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import hashlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tfinputs._process import log
from tfinputs.errors import ConfigError, without_secrets

Path = str | os.PathLike[str]
Paths = Path | Sequence[Path]

_WITH_QUERY = re.compile(r"(https?://)([^?]*)\?(.*)", re.DOTALL)
_SIGNED = re.compile(r"(^|&)(X-Amz-|X-Goog-)?(Signature|sig)=", re.IGNORECASE)
_NAMES_VERSION = re.compile(r"(?:^|&)(?:versionId|generation|snapshot)=[^&]*", re.IGNORECASE)

# Each URL that had a query, by its path. Only requests and pickles get to see one.
urls: dict[str, str] = {}
# Within `listed_once`: what each remote folder holds, and under (path,) an object's `Stat`.
listings: contextvars.ContextVar[dict[Any, Any]] = contextvars.ContextVar("listings")


def _hide_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_secrets(record.getMessage()), ()
    return True


log.addFilter(_hide_secrets)


def normalized(path: Path) -> str:
    """Returns `path` as text, without `file://` or a URL's query, and with `~` expanded."""
    if not isinstance(path, (str, os.PathLike)):
        raise ConfigError(f"{path!r:.80} is not a path. Give a string or a pathlib.Path.")
    if "://" not in (path := os.fspath(path)):
        return os.path.expanduser(path)
    if re.match(r"(https?|s3|gs)://[^/?]*:[^/?]*@", path):
        raise ConfigError(f"{path} holds a password. Use a signed URL, or a bucket's credentials.")
    if url := _WITH_QUERY.fullmatch(path):
        scheme, rest, query = url.groups()
        # A new signature is for the same file, but another query may choose another one.
        choice = "".join(_NAMES_VERSION.findall(query)) if _SIGNED.search(query) else query
        tag = f"query-{hashlib.sha256(choice.encode()).hexdigest()[:12]}@" if choice else ""
        urls[path := f"{scheme}{tag}{rest.rstrip('/')}"] = url[0]
    return os.path.expanduser(path.removeprefix("file://"))


def private_repr(value: Any) -> str:
    """Returns a dataclass's usual repr, but without the queries of its URLs."""
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    shown = ", ".join(f"{f.name}={getattr(value, f.name)!r}" for f in fields if f.repr)
    return without_secrets(f"{type(value).__qualname__}({shown})")


@contextlib.contextmanager
def listed_once() -> Iterator[None]:
    """Within this, one listing of a remote folder answers every question about what is in it."""
    outer = listings.set(listings.get({}))
    try:
        yield
    finally:
        listings.reset(outer)


def is_remote(path: str) -> bool:
    """Returns whether a normalized path has a scheme, such as `gs://`."""
    return "://" in path


def is_web(path: str) -> bool:
    """Returns whether a path is on a web server, which lists no folders and takes no files."""
    return path.startswith(("https://", "http://"))


def absolute(path: Path) -> str:
    """Returns `path` normalized, and independent of the working directory."""
    path = normalized(path)
    return path.rstrip("/") if is_remote(path) else os.path.abspath(path)


def local(path: Path, needed_by: str) -> str:
    """Returns `path` normalized, or raises if it is remote."""
    if is_remote(path := normalized(path)):
        raise ConfigError(f"{path} is not a local file, as {needed_by} needs. Copy or mount it.")
    return path
