"""Generates one problem with the real tensor2tensor: a script, for the interpreter that has it.

That interpreter may be Python 3.7 and has no tfinputs, so this file uses neither.

Usage: python _datagen.py PROBLEM DATA_DIR TMP_DIR USR_DIR REPORT
It writes JSON to REPORT: the problem's description, or why there is none.
"""

from __future__ import annotations

import json
import os
import socket
import sys
import traceback
import urllib.error
from typing import Any


def describe(problem: Any, data_dir: str) -> dict[str, Any]:
    """Returns what the problem's code knows and its shards do not say."""
    from tensor2tensor.data_generators import text_encoder

    encoders = problem.get_feature_encoders(data_dir)
    sizes = problem.get_hparams().vocab_size
    fields = problem.example_reading_spec()[0]
    features = {}
    for name in ("inputs", "targets"):
        encoder, size = encoders.get(name), sizes.get(name)
        facts: dict[str, Any] = {"n_classes": size and int(size)}
        if name in fields:
            facts["shape"] = [int(axis) for axis in getattr(fields[name], "shape", [-1])]
        if isinstance(encoder, text_encoder.ByteTextEncoder):
            facts["characters"] = True
        elif isinstance(encoder, text_encoder.ClassLabelEncoder):
            facts["class_names"] = [str(label) for label in encoder.decode_list(range(size or 0))]
        elif isinstance(encoder, (text_encoder.SubwordTextEncoder, text_encoder.TokenTextEncoder)):
            path = getattr(encoder, "filename", None) or getattr(problem, "vocab_filename", "")
            facts["vocabulary"] = os.path.basename(path)
        features[name] = facts
    return features


def generate(name: str, data_dir: str, tmp_dir: str, usr_dir: str) -> dict[str, Any]:
    try:
        from tensorflow_datasets.core.utils import gcs_utils

        # Or some problems would ask a bucket about their dataset. Old and new TFDS.
        gcs_utils.is_gcs_disabled = lambda: True
        gcs_utils._is_gcs_disabled = True
        from tensor2tensor.bin import t2t_datagen
        from tensor2tensor.utils import registry
        from tensor2tensor.utils.usr_dir import import_usr_dir
    except Exception as error:  # On a TensorFlow that is too new, not only ImportError.
        traceback.print_exc()
        return {"failure": "import", "cause": f"{type(error).__name__}: {error}"}
    import_usr_dir(usr_dir)
    known = registry.list_base_problems()
    if name not in known:
        return {"failure": "unknown", "known": known}
    t2t_datagen.FLAGS(["t2t-datagen", f"--data_dir={data_dir}", f"--tmp_dir={tmp_dir}"])
    t2t_datagen.tf.logging.set_verbosity(t2t_datagen.tf.logging.INFO)
    t2t_datagen.set_random_seed()
    t2t_datagen.generate_data_for_registered_problem(name)
    problem = registry.problem(name)
    try:
        features = describe(problem, data_dir)
    except Exception:  # Model code that no longer runs is no reason to lose hours of data.
        traceback.print_exc()
        features = {}
    return {"stem": problem.dataset_filename(), "features": features}


def main(name: str, data_dir: str, tmp_dir: str, usr_dir: str, report_path: str) -> None:
    try:
        report = generate(name, data_dir, tmp_dir, usr_dir)
    except Exception as error:
        traceback.print_exc()
        requests = sys.modules.get("requests")
        network = (urllib.error.URLError, ConnectionError, socket.timeout)
        offline = isinstance(error, (*network, getattr(requests, "ConnectionError", ())))
        refused = isinstance(error, urllib.error.HTTPError)
        report = {
            "failure": "offline" if offline and not refused else "other",
            "cause": f"{type(error).__name__}: {error}",
        }
    with open(report_path, "w") as file:
        json.dump(report, file)


if __name__ == "__main__":
    # This folder's modules must not stand in for those that a problem imports.
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
    main(*sys.argv[1:])
