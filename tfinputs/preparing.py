"""Downloading and preparing a dataset: once, whole or not at all."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import sys
import traceback
import urllib.error
from collections.abc import Iterator
from typing import Any
from unittest import mock

from tfinputs.errors import ConfigError, DataError, Error, check_choice, choices
from tfinputs.sources.t2t import generation
from tfinputs.sources.t2t.folder import PREFIX
from tfinputs.sources.tfds import prepared
from tfinputs.sources.tfds.prepared import tfds
from tfinputs.storage import atomic, store
from tfinputs.storage.paths import Path, is_remote, normalized

# TFDS retries ten times with pauses that double, so it takes minutes to find that it is offline.
_RETRIES = 4
_FILE_FORMATS = ("tfrecord", "array_record")  # Tensor2Tensor writes only the first.


def problem_of(dataset_name: str) -> str | None:
    """Returns the Tensor2Tensor problem that a dataset's name means; None for a TFDS name."""
    if not isinstance(dataset_name, str) or not dataset_name:
        raise ConfigError(
            f"dataset_name is {dataset_name!r}; give a TFDS name, or t2t_ and a problem's name."
        )
    return dataset_name.removeprefix(PREFIX) if dataset_name.startswith(PREFIX) else None


def default_data_dir(dataset_name: str) -> str:
    root = normalized(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets/")
    return root if problem_of(dataset_name) is None else os.path.join(root, dataset_name)


def prepare(
    dataset_name: str,
    *,
    data_dir: Path | None = None,
    download_dir: Path | None = None,
    manual_dir: Path | None = None,
    file_format: str | None = None,
    t2t_python: Path | None = None,
    t2t_usr_dir: Path | None = None,
) -> str:
    """Prepares a dataset unless that is done, and returns the `data_dir` to read it from.

    It is safe to call again after an interruption, and from several processes at once.

    Args:
        dataset_name: A TFDS name, as `name[/config][:version]`, or `t2t_` and a problem's name.
        data_dir: None: `$TFDS_DATA_DIR`, else `~/tensorflow_datasets/`; for a problem, the
            folder `dataset_name` in that.
        download_dir: None: `download` in `data_dir`, or in the default folder.
        manual_dir: Files that a TFDS dataset asks you to download yourself. None: `manual` in
            `download_dir`.
        file_format: How TFDS stores the examples: "tfrecord" or "array_record". None: as it likes.
        t2t_python: A Python that has tensor2tensor. None: `$TFINPUTS_T2T_PYTHON`, else this one.
        t2t_usr_dir: A package of your own problems.
    """
    problem = problem_of(dataset_name)
    if file_format is not None:
        check_choice("file_format", file_format, _FILE_FORMATS[: 2 if problem is None else 1])
    folder = normalized(data_dir) if data_dir else default_data_dir(dataset_name)
    root = os.path.dirname(folder) if problem is not None and not data_dir else folder
    downloads = normalized(download_dir or os.path.join(root, "download"))
    try:
        if problem is None:
            manual = normalized(manual_dir) if manual_dir else None
            _prepare_tfds(dataset_name, folder, downloads, manual, file_format)
        elif not generation.is_generated(problem, folder):
            if manual_dir:
                raise ConfigError(
                    "manual_dir is for TFDS. Tensor2Tensor looks for your files in download_dir."
                )
            if not store.of(folder, downloads).is_local:
                raise ConfigError(f"{problem!r} must be generated in a local folder. Copy it then.")
            with _locked(folder, "t2t"):
                if not generation.is_generated(problem, folder):
                    generation.generate(problem, folder, downloads, t2t_python, t2t_usr_dir)
    except OSError as error:
        raise DataError(
            f"Cannot prepare {dataset_name} in {folder}: {error}. Check the folder's permissions "
            "and free space, and run this again."
        ) from error
    return folder


def _locked(folder: str, name: str) -> contextlib.AbstractContextManager[bool]:
    """Waits for others who prepare `name` in `folder`. Yields False where there are no locks."""
    if not store.of(folder).is_local:
        return contextlib.nullcontext(False)
    os.makedirs(folder, exist_ok=True)
    notice = f"Waiting for another process that is preparing data in {folder}."
    return atomic.locked(os.path.join(folder, f".{name}.lock"), notice=notice)


def _is_prepared(dataset_name: str, folder: str, file_format: str | None) -> bool:
    try:
        found = prepared.find_folder(dataset_name, folder)
    except prepared.NotPreparedError:
        return False
    stored = prepared.read_json(os.path.join(found, prepared.INFO)).get("fileFormat", "tfrecord")
    if file_format not in (None, stored):
        raise ConfigError(
            f"{found} holds {dataset_name} as {stored} already. For {file_format}, give another "
            "data_dir."
        )
    return True


def _prepare_tfds(
    dataset_name: str, folder: str, downloads: str, manual: str | None, file_format: str | None
) -> None:
    name, config, version = prepared.parse_name(dataset_name)
    # This also refuses an unknown name or config, and asks no server.
    if _is_prepared(dataset_name, folder, file_format):
        return
    if any(is_remote(path) and not path.startswith("gs://") for path in (folder, downloads)):
        raise ConfigError(f"TFDS cannot write to {folder}. Prepare it in a local folder, and copy.")
    kind = prepared.builder_class(name)
    try:
        with prepared.offline():
            builder = kind(data_dir=folder, config=config, version=version)
    except (AssertionError, ValueError) as error:
        hint = choices(version, [str(kind.VERSION)]) if version else "Check the name."
        cause = prepared.first_line(error)
        raise ConfigError(f"TFDS cannot prepare {dataset_name}: {cause} {hint}") from None
    with _locked(folder, name) as locked:
        if _is_prepared(dataset_name, folder, file_format):
            return
        _clear_leftovers(os.fspath(builder.data_dir), locked)
        settings = tfds.download.DownloadConfig(manual_dir=manual, try_download_gcs=False)
        try:
            with _quiet_tfds():
                builder.download_and_prepare(
                    download_dir=downloads, download_config=settings, file_format=file_format
                )
        except Exception as error:  # A builder is anyone's code.
            raise _explained(dataset_name, builder, error) from error


def _clear_leftovers(version_dir: str, locked: bool) -> None:
    """Removes what a killed run left, and refuses a folder that TFDS would take for finished."""
    if not store.of(version_dir).is_local:
        return
    parent, version = os.path.split(version_dir.rstrip("/"))
    if locked:  # Else one of them may be another process's work in progress.
        tag = "[A-Z0-9]" * 6
        for pattern in (f"incomplete.{tag}_{version}", f"{version}.incomplete{tag}"):  # New, old.
            for stale in glob.glob(os.path.join(glob.escape(parent), pattern)):
                shutil.rmtree(stale, ignore_errors=True)
    if os.path.isdir(version_dir):
        if os.listdir(version_dir):
            raise DataError(
                f"{version_dir} has files but no {prepared.INFO}, as after an interrupted copy. "
                "Finish the copy, or delete the folder and run this again."
            )
        if os.path.islink(version_dir):
            raise DataError(
                f"{version_dir} is a link, and TFDS would replace it by a folder. Remove it, and "
                f"make {parent} the link."
            )
        os.rmdir(version_dir)


@contextlib.contextmanager
def _quiet_tfds() -> Iterator[None]:
    """Keeps TFDS off stdout, shows its bars only on a terminal, and makes it give up sooner."""
    from tensorflow_datasets.core.download import downloader
    from tensorflow_datasets.core.utils import tqdm_utils

    bars = tqdm_utils._active and sys.stderr and sys.stderr.isatty()
    with (
        contextlib.redirect_stdout(sys.stderr),
        mock.patch.object(downloader, "MAX_RETRIES", _RETRIES, create=True),
        mock.patch.object(tqdm_utils, "_active", bars),
    ):
        yield


def _explained(dataset_name: str, builder: Any, error: Exception) -> Error:
    import requests

    cause = " ".join(str(error).split())[:600].rstrip(".")
    unreachable = (requests.ConnectionError, requests.Timeout, urllib.error.URLError)
    if isinstance(error, unreachable) and not isinstance(error, requests.exceptions.SSLError):
        url = getattr(getattr(error, "request", None), "url", None) or cause
        return DataError(
            f"Cannot reach {url} for {dataset_name}. This machine may be offline: connect and run "
            "this again, or prepare the dataset elsewhere and copy its folder."
        )
    remedy = "Mend that and run this again; finished downloads are kept."
    if "manual" in cause.lower():
        remedy = "Download the files yourself, and give their folder as --manual_dir."
    # The innermost line of the builder's own code, which may lie in the module of a base class.
    modules = {kind.__module__ for kind in type(builder).__mro__}
    places = [
        f" at {frame.f_code.co_filename}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if (module := frame.f_globals.get("__name__", "")) in modules
        and not module.startswith("tensorflow_datasets.core.")
    ]
    return DataError(
        f"Preparing {dataset_name} failed{''.join(places[-1:])}: {type(error).__name__}: {cause}. "
        f"{remedy}"
    )
