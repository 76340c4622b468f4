"""obstore's client for each bucket or host, and the requests that we make of it."""

from __future__ import annotations

import asyncio
import datetime
import importlib.util
import os
import shutil
import sys
import tempfile
import threading
import urllib.parse
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from tfinputs._process import PerProcess
from tfinputs.errors import ConfigError
from tfinputs.storage import credentials, paths
from tfinputs.storage.interface import Stat
from tfinputs.storage.transfers import Failure, Server

T = TypeVar("T")

# obstore repeats single pages of a list and parts of an upload. `Server.ask` holds the deadline.
_RETRIES = {
    "max_retries": 2,
    "retry_timeout": datetime.timedelta(seconds=10),
    "backoff": {
        "init_backoff": datetime.timedelta(milliseconds=10),
        "max_backoff": datetime.timedelta(seconds=1),
        "base": 2,
    },
}
_OPTIONS = {"allow_http": True, "timeout": "600s", "read_timeout": "60s"}

_IMPORTED_IN = os.getpid()
_library: PerProcess[tuple[Any, Any]] = PerProcess()
_clients: PerProcess[tuple[threading.Lock, dict[tuple[Any, ...], Client]]] = PerProcess()


def _load() -> tuple[Any, Any]:
    """Returns obstore's functions and its stores."""
    inherited = os.getpid() != _IMPORTED_IN and "obstore" in sys.modules
    import obstore.store

    if not inherited:
        return obstore, obstore.store
    # Its threads do not survive a fork, and it cannot start them twice. A copy of it can.
    original = sys.modules["obstore._obstore"]
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copy(str(original.__file__), folder)
        spec: Any = importlib.util.spec_from_file_location(original.__name__, copy)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module, module._store


def _stat(path: str, meta: dict[str, Any]) -> Stat:
    # A list quotes an ETag or does not, as it likes.
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
    return Stat(path, meta["size"], tag or int(meta["last_modified"].timestamp()))


class Client(Server):
    """Requests by path, to one bucket or to one folder of a web server."""

    def __init__(self, root: str) -> None:
        super().__init__()
        self.scheme, _, self._bucket = root.partition("://")
        self._root, self.is_bucket = root, self.scheme in credentials.REMEDIES
        self._settings = credentials.settings(self.scheme) if self.is_bucket else {}
        self._obstore, self._stores = _library.get(_load)
        self._connect()

    def _connect(self) -> None:
        shared = {"retry_config": _RETRIES, "client_options": _OPTIONS}
        if self.is_bucket:
            kind = self._stores.S3Store if self.scheme == "s3" else self._stores.GCSStore
            self._store = kind(self._bucket, **self._settings, **shared)
        else:
            self._store = self._stores.HTTPStore(self._root, **shared)

    def _key(self, path: str) -> str:
        if self.is_bucket:
            return path[len(self._root) :].strip("/")
        return "" if "?" in self._root else urllib.parse.unquote(os.path.basename(path))

    async def _ask(
        self, path: str, send: Callable[[str], Awaitable[T]], size: int | None = None
    ) -> T:
        region = self._settings.get("region")
        try:
            return await self.ask(path, lambda: send(self._key(path)), size)
        except Failure as failure:
            if region and failure.status in (301, 400):
                found = await asyncio.to_thread(
                    credentials.bucket_region, self._bucket, self._settings
                )
                if found not in (None, region):
                    self._settings["region"] = found
                    self._connect()
                    return await self._ask(path, send, size)
            failure.remedy = self._remedy(failure)
            raise

    def _remedy(self, failure: Failure) -> str:
        where = credentials.REMEDIES.get(self.scheme)
        if failure.status in (400, 401, 403):
            if not where:
                return "Use a public URL, or a signed one that has not expired."
            if self._settings["skip_signature"]:
                return f"No credentials were found, and this is not public. Give them by {where}."
            return f"Check the path, and that the credentials are current and allow this: {where}."
        if failure.status == 404:
            return "Check the path" + (", the bucket's name and the endpoint." if where else ".")
        if failure.status == 301:
            return "Set AWS_REGION to the bucket's."
        if failure.status == 200:
            return "Download the file, or serve it from a bucket or a server that has ranges."
        if failure.status and failure.passing:
            return "Start the job again when the server is back, or lower Resources(requests=)."
        return failure.remedy

    async def read(self, path: str, start: int, end: int) -> tuple[Stat, Any]:
        """Returns the object as it is now, and those of these bytes that it has."""

        async def send(key: str) -> tuple[Stat, Any]:
            got = await self._obstore.get_async(self._store, key, options={"range": (start, end)})
            return _stat(path, got.meta), await got.bytes_async()

        try:
            return await self._ask(path, send, end - start)
        except Failure as failure:
            if failure.status != 416:
                raise
        return await self.stat(path) if start else Stat(path, 0, 0), b""

    async def stat(self, path: str) -> Stat:
        if not self.is_bucket:  # A URL is signed for GET alone.
            return (await self.read(path, 0, 1))[0]
        meta = await self._ask(path, lambda key: self._obstore.head_async(self._store, key), 0)
        return _stat(path, meta)

    async def list(self, folder: str) -> dict[str, Stat | None]:
        """Returns the objects in a folder by name, and None for each folder in it."""
        send = self._obstore.list_with_delimiter_async
        found = await self._ask(folder, lambda key: send(self._store, key or None))
        inner = dict.fromkeys(map(os.path.basename, found["common_prefixes"]))
        files = {
            (name := os.path.basename(meta["path"])): _stat(f"{folder}/{name}", meta)
            for meta in found["objects"]
            if meta["path"] != self._key(folder)  # Consoles mark a folder with an empty object.
        }
        return files | {name: None for name in inner if not files.get(name, (0, 0))[1]}

    async def upload(self, file: str, path: str) -> None:
        part = max(8 * 2**20, os.path.getsize(file) // 9000)  # An object has 10,000 at most.

        async def send(key: str) -> None:
            with open(file, "rb") as opened:
                await self._obstore.put_async(
                    self._store, key, opened, chunk_size=part, max_concurrency=8
                )

        await self._ask(path, send)

    async def copy(self, source: str, path: str) -> None:
        send = self._obstore.copy_async
        await self._ask(path, lambda key: send(self._store, self._key(source), key))

    async def delete(self, path: str) -> None:
        await self._ask(path, lambda key: self._obstore.delete_async(self._store, key))


def finder() -> Callable[[str], Client]:
    """Returns the function that gives a path's client, for the variables as they are now."""
    lock, clients = _clients.get(lambda: (threading.Lock(), {}))
    names = sorted(name for name in os.environ if name.startswith(credentials.VARIABLES))
    variables = tuple((name, os.environ[name]) for name in names)

    def find(path: str) -> Client:
        scheme, _, rest = path.partition("://")
        if not (bucket := rest.partition("/")[0]):
            raise ConfigError(f"{path} names no bucket or host. Write {scheme}://name/path.")
        if scheme in credentials.REMEDIES:
            root = f"{scheme}://{bucket}"
        else:
            root = url if "?" in (url := paths.urls.get(path, path)) else os.path.dirname(url)
        with lock:
            if (root, variables) not in clients:
                clients[root, variables] = Client(root)
            return clients[root, variables]

    return find
