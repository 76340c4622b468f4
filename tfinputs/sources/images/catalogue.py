"""Lists the images below a folder, and tells them from hidden and stray files."""

from __future__ import annotations

import collections
import contextlib
import heapq
import itertools
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tfinputs._process import check_cancelled, parallel_map, progress
from tfinputs.errors import DataError
from tfinputs.resources import Resources
from tfinputs.spec import Arrays
from tfinputs.storage import cache, paths, store

# Also formats that nothing here decodes: such an image is then an error, and is not lost.
_IMAGE = re.compile(
    r"\.(jpe?g|jpe|jfif|a?png|gif|bmp|webp|tiff?|p[bgpn]m|avif|hei[cf]|jp2|jxl|exr|tga|dcm|psd)$",
    re.IGNORECASE,
)
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM....\0\0\0\0|RIFF....WEBP|II\*\0|MM\0\*|P[1-6]\s+[\d#]"
    rb"|....ftyp(avif|hei[cx]|mif1)",
    re.DOTALL,
)
# Not looked into: annotations, of which each image may have one, and backups or unfinished copies.
_SIDECAR = re.compile(
    r"(\.(txt|json|xml|xmp|csv|md|ya?ml|mat|index|bak|tmp|part|partial|crdownload)|~|\$folder\$)$",
    re.IGNORECASE,
)
# What operating systems, file servers and tools leave behind, often with thumbnails inside.
_HIDDEN = (".", "__MACOSX", "__pycache__", "@eaDir", "lost+found", "$RECYCLE.BIN")

_Stamp = tuple[int, int, int, int]  # A size, two times and an inode.

_KIND = "image-list-v1"
# A folder's times are coarse, so one that had just changed may change again without moving them.
_SETTLED_NS = 2 * 10**9


def is_hidden(name: str) -> bool:
    return name.startswith(_HIDDEN)


def is_sidecar(name: str) -> bool:
    return bool(_SIDECAR.search(name))


def is_image(path: str) -> bool:
    """Returns whether a file is an image by its suffix or, failing that, by its first bytes."""
    if _IMAGE.search(path):
        return True
    if is_sidecar(path) or (store.of(path).is_local and not os.path.isfile(path)):
        return False
    with store.open(path) as file:
        return bool(_SIGNATURE.match(file.read(16)))


def subfolders(folder: str) -> list[str]:
    names = [name for name in store.list_folder(folder, denied_ok=True) if not is_hidden(name)]
    return [name for name in names if store.is_folder(os.path.join(folder, name))]


def some_files(folder: str, most: int = 32) -> Iterator[str]:
    """Yields visible files below `folder`, from about `most` names of each of `most` folders."""
    waiting = [folder]
    for _ in range(most):
        if not waiting:
            return
        names = store.list_folder(base := waiting.pop(), denied_ok=True)
        names = [name for name in names if not is_hidden(name)]
        for name in names[:: len(names) // most + 1]:
            if store.is_folder(path := os.path.join(base, name)):
                waiting.append(path)
            else:
                yield path


def packed(texts: Sequence[str]) -> np.ndarray:
    """Returns texts as one array of bytes, in which each ends with a zero."""
    return np.frombuffer(os.fsencode("\0".join([*texts, ""])), np.uint8)


def unpacked(array: np.ndarray) -> list[str]:
    return os.fsdecode(array.tobytes()).split("\0")[:-1]


class Catalogue(Sequence[str]):
    """The paths of the images below a folder, sorted by their parts, in a few flat arrays.

    Attributes:
        root: The folder.
        folders: Its visible subfolders, sorted.
        counts: How many images each of those holds, at any depth.
        used: Those subfolders that hold any.
        names: The images' paths from `root`, `packed`.
        hidden, stray: How many files and folders were passed over.
        first_stray: The paths of the first few that are not hidden.
    """

    def __init__(self, root: str, resources: Resources) -> None:
        found = _cached(root, resources) if store.of(root).is_local else _of_bucket(root)
        self.root, self.names, self.counts = root, found["names"], found["counts"]
        self.folders, self.first_stray = unpacked(found["folders"]), unpacked(found["first_stray"])
        self.used = list(itertools.compress(self.folders, self.counts))
        self.hidden, self.stray = found["passed"].tolist()
        self._starts = np.concatenate([[0], np.flatnonzero(self.names == 0) + 1])
        self._sizes, self._versions = found.get("sizes"), found.get("versions")

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, row: int) -> str:  # type: ignore[override]
        name = self.names[self._starts[row] : self._starts[row + 1] - 1]
        return os.path.join(self.root, os.fsdecode(name.tobytes()))

    def stat(self, row: int) -> store.Stat:
        """Returns an object as it was listed, or a local file as it is now."""
        if self._sizes is None or self._versions is None:
            return store.stat(self[row])
        return store.Stat(self[row], int(self._sizes[row]), self._versions[row])

    def stamps(self) -> tuple[np.ndarray, bytes]:
        """Returns each image's size, and bytes that change when any image does.

        Local files are asked, since writing to a file leaves its folder's times as they were.
        """
        if self._sizes is not None and self._versions is not None:
            return self._sizes, packed(list(map(str, self._versions))).tobytes()
        files = (os.path.join(self.root, name) for name in unpacked(self.names))
        try:
            stamps = np.fromiter(map(_stamp, files), np.dtype((np.int64, 4)), len(self))
        except OSError as error:
            raise store.unreadable(error.filename, error.strerror) from None
        return stamps[:, 0], stamps[:, 1:3].tobytes()


def _stamp(path: str) -> _Stamp:
    now = os.stat(path)
    return now.st_size, now.st_mtime_ns, now.st_ctime_ns, now.st_ino % 2**63


def _listing(files: Iterable[str], stray: set[str], folders: Sequence[str], hidden: int) -> Arrays:
    """Returns the arrays of a `Catalogue`. The `files` that are not `stray` are its images."""
    images = [name for name in files if name not in stray]
    images.sort(key=lambda name: name.replace("/", "\0"))
    counts = collections.Counter(name.partition("/")[0] for name in images)
    return {
        "names": packed(images),
        "folders": packed(sorted(folders)),
        "counts": np.array([counts[folder] for folder in sorted(folders)], np.int64),
        "passed": np.array([hidden, len(stray)]),
        "first_stray": packed(sorted(stray)[:3]),
    }


def _cached(root: str, resources: Resources) -> Arrays:
    """Returns the last listing, if no folder has changed since: one `stat` of each tells."""
    made: Arrays = {}

    def build() -> Arrays:
        made.update(_of_disk(root))
        return made

    found = cache.cached_arrays(resources, _KIND, root, build)
    with contextlib.suppress(OSError):
        watched = (os.path.join(root, name) for name in unpacked(found["watched"]))
        stamps = ([*_stamp(path)] for path in watched)
        if made or (found["settled"] and found["stamps"].tolist() == list(stamps)):
            return found
    with contextlib.suppress(OSError):
        cache.entry_path(resources, _KIND, root).unlink()
        cache.cached_arrays(resources, _KIND, root, build)
    return made or build()  # Another process's listing may be older than this call.


def _of_disk(root: str) -> Arrays:
    began = time.time_ns()
    try:
        files, folders, hidden, watched = walk(root)
        others = [name for name in files if not _IMAGE.search(name)]
        # Those that are judged by their bytes, which may change.
        sniffed = {n: _stamp(os.path.join(root, n)) for n in others if not is_sidecar(n)}
        stray = {name for name in others if not is_image(os.path.join(root, name))}
        watched |= {name: stamp for name, stamp in sniffed.items() if name in stray}
    except OSError as error:
        raise store.unreadable(error.filename, error.strerror) from None
    stamps = np.array(list(watched.values()), np.int64)
    return {
        **_listing(files, stray, folders, hidden),
        "watched": packed(list(watched)),
        "stamps": stamps,
        "settled": np.array(stamps[:, 2].max() < began - _SETTLED_NS),
    }


def walk(root: str) -> tuple[list[str], list[str], int, dict[str, _Stamp]]:
    """Walks a local folder and its links, taking each folder once.

    Returns:
        The visible files, as paths from `root`; the subfolders of `root` itself; how many names
        were hidden; and a stamp of each folder, taken before it was listed.
    """
    files, folders, hidden, stamps = [], [], 0, {}
    above = {os.path.abspath(root), os.path.realpath(root)}
    seen = {
        os.path.realpath("/".join(path.split("/")[:parts]) or "/")
        for path in above
        for parts in range(1, path.count("/") + 1)
    } - above
    waiting = [(0, "")]  # By the links on its way, so that a folder keeps its own name.
    with progress("Listing images", None, "files") as bar:
        while waiting:
            check_cancelled()
            links, folder = heapq.heappop(waiting)
            stamps[folder] = _stamp(path := os.path.join(root, folder))
            if (real := os.path.realpath(path)) in seen:
                continue
            seen.add(real)
            with os.scandir(path) as entries:
                for entry in entries:
                    if entry.name.startswith(_HIDDEN):
                        hidden += 1
                    elif entry.is_dir():
                        if not folder:
                            folders.append(entry.name)
                        inner = f"{folder}{entry.name}/"
                        heapq.heappush(waiting, (links + entry.is_symlink(), inner))
                    elif entry.is_symlink() and not os.path.exists(entry):
                        raise DataError(f"The link {entry.path} leads nowhere. Mend or remove it.")
                    else:
                        files.append(folder + entry.name)
            bar.update(len(files) - bar.n)
    return files, folders, hidden, stamps


def _of_bucket(root: str) -> Arrays:
    """Lists anew each time, since a bucket has no folders whose times would show a change."""
    with paths.listed_once():  # The glob lists all folders of one depth together.
        matches = {path: store.is_folder(path) for path in store.glob(f"{root}/**")}
        start = len(root) + 1
        shown = [path for path in matches if not any(map(is_hidden, path[start:].split("/")))]
        objects = store.stat_all([path for path in shown if not matches[path]])
        inside = [store.list_folder(path) for path in [root, *filter(matches.get, shown)]]
    named = {found.path[start:]: found for found in objects}
    hidden = sum(is_hidden(name) for names in inside for name in names)
    others = [name for name in named if not _IMAGE.search(name)]
    verdicts = parallel_map(is_image, [named[n].path for n in others], store.of(root).concurrency)
    stray = {name for name, verdict in zip(others, verdicts, strict=True) if not verdict}
    folders = [path[start:] for path in shown if matches[path] and "/" not in path[start:]]
    found = _listing(named, stray, folders, hidden)
    images = [named[name] for name in unpacked(found["names"])]
    found["sizes"] = np.array([image.size for image in images], np.int64)
    found["versions"] = np.array([image.version for image in images], object)
    return found
