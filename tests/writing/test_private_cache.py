"""No other user can read the cache, and what another could have written is not believed."""

import os

import numpy as np
import pytest

from tests.writing.support import mode
from tfinputs import Resources
from tfinputs.storage import cache

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's files")


def small(resources, key, value):
    found = cache.cached_arrays(resources, "test-v1", key, lambda: {"x": np.array([value])})
    return found["x"][0]


def large(resources, key, value):
    path = cache.cached_file(resources, "test-v1", key, lambda to: to.write_bytes(bytes([value])))
    return path.read_bytes()[0]


@pytest.fixture(params=[small, large])
def get(request):
    return request.param


def test_the_default_folder_is_closed_even_if_it_was_open(tmp_path, monkeypatch, get):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "tfinputs").mkdir(0o755)
    assert (get(Resources(), "a", 1), get(Resources(), "a", 2)) == (1, 1)
    entry = cache.entry_path(Resources(), "test-v1", "a")
    assert list(map(mode, [entry, entry.parent, tmp_path / "tfinputs"])) == [0o600, 0o700, 0o700]


def test_in_a_shared_folder_only_our_own_folders_are_closed(tmp_path, get):
    for name in (f"rows-v1/{'0' * 32}", f"photos-v2/{'0' * 32}", "test-v1/notes.txt"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).parent.chmod(0o755)
        (tmp_path / name).touch()
    tmp_path.chmod(0o775)
    resources = Resources(cache_dir=tmp_path)
    assert (get(resources, "a", 1), get(resources, "a", 2)) == (1, 1)
    assert mode(tmp_path) == 0o775
    assert {path.name: mode(path) for path in tmp_path.iterdir()} == {
        "rows-v1": 0o700,
        "photos-v2": 0o755,
        "test-v1": 0o755,
        f"test-v1.user-{os.geteuid()}": 0o700,
    }


@pytest.mark.parametrize(
    "expose",
    [
        lambda entry: entry.chmod(0o666),
        lambda entry: entry.parent.chmod(0o770),
        pytest.param(lambda entry: os.chown(entry, 4321, -1), marks=as_root),
        pytest.param(lambda entry: os.chown(entry.parent, 4321, -1), marks=as_root),
    ],
)
def test_an_entry_that_others_could_have_replaced_is_built_again(tmp_path, get, expose):
    resources = Resources(cache_dir=tmp_path)
    assert (get(resources, "a", 1), get(resources, "b", 7)) == (1, 7)
    entry = cache.entry_path(resources, "test-v1", "a")
    cache.entry_path(resources, "test-v1", "b").replace(entry)
    expose(entry)
    assert (get(resources, "a", 1), get(resources, "a", 2)) == (1, 1)
