"""Keeps every test off the network and out of the user's folders."""

import os

os.environ["NO_GCE_CHECK"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import pytest

from tests.stores.conftest import bucket, minio, minio_server  # noqa: F401


@pytest.fixture(autouse=True, scope="session")
def private_folders(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TFDS_DATA_DIR", str(tmp_path_factory.mktemp("tensorflow_datasets")))
        yield
