"""Real TFDS builders, which download from a server on the loopback address."""

import http.server
import json
import threading

import numpy as np
import pytest
import tensorflow_datasets as tfds

from tfinputs.recipes import streams


class StreamsDigits(tfds.core.GeneratorBasedBuilder):
    """Example i of a split is an image filled with i, and the label i % 3."""

    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=n) for n in ("usual", "full", "bare"))
    url = None
    fail_at = None

    def _info(self):
        features = {
            "image": tfds.features.Tensor(shape=(4, 2, 1), dtype=np.uint8),
            "outline": tfds.features.Tensor(shape=(4, 2, 1), dtype=np.uint8),
            "label": tfds.features.ClassLabel(names=["a", "b", "c"]),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=None if self.builder_config.name == "bare" else ("image", "label"),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager):
        sizes = json.loads(dl_manager.download(self.url).read_text())[self.builder_config.name]
        return {split: self._generate_examples(size) for split, size in sizes.items()}

    def _generate_examples(self, size):
        for i in range(size):
            if i == self.fail_at:
                raise KeyboardInterrupt
            image = np.full((4, 2, 1), i, np.uint8)
            yield i, {"image": image, "outline": 255 - image, "label": i % 3}


SIZES = {
    "usual": {"train": 100, "test": 10},
    "full": {"train": 4, "validation": 3, "test": 2},
    "bare": {"train": 8},
}


@pytest.fixture(scope="package")
def server():
    """Serves `SIZES`, and counts the requests."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests += 1
            self.send_response(200 if self.path == "/sizes.json" else 404)
            self.end_headers()
            self.wfile.write(json.dumps(SIZES).encode())

        def log_message(self, *_):
            pass

    with (
        http.server.HTTPServer(("127.0.0.1", 0), Handler) as started,
        pytest.MonkeyPatch.context() as patch,
    ):
        started.requests = 0
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(StreamsDigits, "url", f"http://127.0.0.1:{started.server_port}/sizes.json")
        threading.Thread(target=started.serve_forever, args=(0.01,), daemon=True).start()
        yield started
        started.shutdown()


@pytest.fixture
def builder(server):
    return StreamsDigits


@pytest.fixture(scope="package")
def digits(server, tmp_path_factory):
    """A folder in which every config is prepared."""
    folder = tmp_path_factory.mktemp("digits")
    for config in SIZES:
        streams.prepare(f"streams_digits/{config}", data_dir=folder)
    return folder
