"""Paths as users write them: with `~`, with `file://`, or with the scheme of a remote store."""

from __future__ import annotations

import contextlib
import contextvars
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tfinputs.errors import ConfigError

Path = str | os.PathLike[str]
Paths = Path | Sequence[Path]

_WITH_QUERY = re.compile(r"(https?://)([^?]*)\?(.*)", re.DOTALL)
_SIGNED = re.compile(r"(^|&)(X-Amz-|X-Goog-)?(Signature|sig)=", re.IGNORECASE)
_NAMES_VERSION = re.compile(r"(?:^|&)(?:versionId|generation|snapshot)=[^&]*", re.IGNORECASE)

# Each URL that had a query, by its path. Only requests and pickles get to see one.
urls: dict[str, str] = {}
# What is known of remote folders within `listed_once`.
listings: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("listings")


def normalized(path: Path) -> str:
    """Returns `path` as text, without `file://` or a URL's query, and with `~` expanded."""
    if not isinstance(path, (str, os.PathLike)):
        raise ConfigError(f"{path!r:.80} is not a path. Give a string or a pathlib.Path.")
    if url := _WITH_QUERY.fullmatch(path := os.fspath(path)):
        scheme, rest, query = url.groups()
        # A new signature is for the same file, but another query may choose another one.
        choice = "".join(_NAMES_VERSION.findall(query)) if _SIGNED.search(query) else query
        tag = f"query-{hashlib.sha256(choice.encode()).hexdigest()[:12]}@" if choice else ""
        urls[path := f"{scheme}{tag}{rest.rstrip('/')}"] = url[0]
    return os.path.expanduser(path.removeprefix("file://"))


def with_query(path: str) -> str:
    """Returns the URL that `normalized` made this path of."""
    return urls.get(path, path)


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


def absolute(path: Path) -> str:
    """Returns `path` normalized, and independent of the working directory."""
    path = normalized(path)
    return path.rstrip("/") if is_remote(path) else os.path.abspath(path)


def local(path: Path, needed_by: str) -> str:
    """Returns `path` normalized, or raises if it is remote."""
    if is_remote(path := normalized(path)):
        raise ConfigError(f"{path} is not a local file, as {needed_by} needs. Copy or mount it.")
    return path
