"""Remote TPU hosts run only a graph, which reads gs:// with TensorFlow's own client."""

import os
import ssl
import subprocess

import pytest

from tests.jobs.conftest import start, start_confined  # noqa: F401
from tests.jobs.support import say, write_shards
from tests.stores import server


def stream_from_a_graph(folder):
    key, certificate = f"{folder}/key", f"{folder}/certificate"
    command = ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=test"]
    command += ["-addext", "subjectAltName=DNS:*.googleapis.com"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True)
    with server.Server(f"{folder}/bucket") as bucket:
        bucket.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        bucket.tls.load_cert_chain(certificate, key)
        os.environ.update(bucket.environment, CURL_CA_BUNDLE=certificate)
        # With an emulator, the stream would not be left to TensorFlow.
        os.environ["GOOGLE_BASE_URL"] = os.environ.pop("STORAGE_EMULATOR_HOST")
        os.environ["GOOGLE_SKIP_SIGNATURE"] = "true"
        import tensorflow as tf

        import tfinputs

        def shipped(paths):
            source = tfinputs.TFRecords(paths)
            dataset = tfinputs.InputFn(source, batch_size=10, training=True, read="streamed")()
            policy = tf.data.experimental.ExternalStatePolicy.IGNORE
            graph = dataset._as_serialized_graph(external_state_policy=policy)
            bucket.reset()
            copy = tf.raw_ops.DatasetFromGraph(graph_def=graph)
            batches = tf.data.experimental.from_variant(copy, dataset.element_spec).take(40)
            return b"PyFunc" in graph.numpy(), [batch["id"].numpy() for batch in batches]

        local = shipped(write_shards(bucket.folder, [100, 70, 130]))
        remote = shipped(bucket.url("data-*.tfrecord", "gs"))
        say(local=local, remote=remote, hosts=list({r.headers["host"] for r in bucket.log}))


@pytest.mark.slow
def test_a_stream_needs_no_python_and_gives_the_local_batches(tmp_path, start_confined):  # noqa: F811
    heard = start_confined(stream_from_a_graph, str(tmp_path)).hear()
    uses_python, batches = heard["remote"]
    assert not uses_python and heard["remote"] == heard["local"]
    assert {number for batch in batches for number in batch} == set(range(300))
    assert "storage.googleapis.com" in heard["hosts"]
