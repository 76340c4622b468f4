"""Windows, slices and patches of HDF5 files, against a PyTorch dataset over h5py.

The peer keeps its files and datasets open in each worker, and reads only the rows or the box that
it needs. Each example carries its place, by which it is checked against the file.
"""

from __future__ import annotations

import functools
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.formats import common
from benchmarks.harness import Checker, Contender, Ratio, Workload, made, one_epoch_of

DEMOS, STEPS, SIDE, HORIZON, WINDOW_BATCH = 100, 100, 84, 16, 64
SCANS, SLICES, HEIGHT, WIDTHS, SLICE_BATCH = 12, 16, 640, (368, 372), 8
VOLUMES, VOLUME, PATCH, PATCH_COUNT, PATCH_BATCH = 4, (128, 256, 256), (64, 128, 128), 50, 2


@functools.cache
def _file(path: pathlib.Path) -> Any:
    import h5py

    return h5py.File(path)


@functools.cache
def _dataset(path: pathlib.Path, name: str) -> Any:
    return _file(path)[name]


def _torch(item: Callable[[int], Any], count: int, batch: int) -> Iterator[Any]:
    import torch

    class Items:
        __getitem__ = staticmethod(item)

    torch.set_num_threads(1)
    order = (indices.tolist() for indices in common.permutations(count, batch))
    options = {"num_workers": common.CORES, "prefetch_factor": 4}
    yield from torch.utils.data.DataLoader(Items(), batch_sampler=order, **options)


def _contenders(
    source: Callable[..., Any], peer: Callable[..., Any], batch: int
) -> Sequence[Contender]:
    def ours(folder: pathlib.Path, **limits: int) -> Any:
        import tfinputs

        examples = source(folder, tfinputs.Resources(**limits))
        return tfinputs.InputFn(examples, batch_size=batch, training=True)()

    return [
        Contender("tfinputs", ours, common.OURS),
        Contender(common.UNKEPT, functools.partial(ours, memory=common.SMALL_MEMORY), common.OURS),
        Contender("PyTorch DataLoader", peer, ("torch", "h5py")),
    ]


def demos(folder: pathlib.Path) -> pathlib.Path:
    """As robomimic stores them. An action starts with the numbers of its demo and its step."""

    def write(path: pathlib.Path) -> None:
        import h5py

        rng = np.random.default_rng(0)
        with h5py.File(path, "w") as file:
            for n in range(DEMOS):
                demo, actions = file.create_group(f"data/demo_{n}"), rng.random((STEPS, 7), "f4")
                actions[:, 0], actions[:, 1] = n, np.arange(STEPS)
                demo["actions"], demo["obs/state"] = actions, rng.random((STEPS, 9), "f4")
                demo["obs/image"] = rng.integers(256, size=(STEPS, SIDE, SIDE, 3), dtype="u1")

    return made(folder / "demos.hdf5", write)


OFFSETS = {"obs/image": range(-1, 1), "obs/state": range(-1, 1), "actions": range(HORIZON)}


def windows(folder: pathlib.Path, resources: Any) -> Any:
    import tfinputs

    options = {"features": list(OFFSETS), "parts": "data/demo_*", "resources": resources}
    return tfinputs.HDF5(demos(folder), **options).windows(OFFSETS, pad="edge")


def _window(path: pathlib.Path, index: int) -> dict[str, np.ndarray]:
    demo, step = divmod(index, STEPS)
    window = {}
    for name, offsets in OFFSETS.items():
        start, stop = step + offsets.start, step + offsets.stop
        rows = _dataset(path, f"data/demo_{demo}/{name}")[max(start, 0) : stop]
        if len(rows) < len(offsets):
            rows = rows[np.arange(start, stop).clip(0, STEPS - 1) - max(start, 0)]
        window[name] = rows
    return window


def torch_windows(folder: pathlib.Path) -> Iterator[Any]:
    return _torch(functools.partial(_window, demos(folder)), DEMOS * STEPS, WINDOW_BATCH)


def windows_checker(folder: pathlib.Path) -> Checker:
    def places(batch: Any) -> list[int]:
        import h5py

        found = batch["actions"][:, 0, :2].astype(int).tolist()
        with h5py.File(demos(folder)) as file:
            for row, (demo, step) in list(enumerate(found))[::8]:
                for name, offsets in OFFSETS.items():
                    steps = np.add(step, offsets).clip(0, STEPS - 1)
                    expected = [file[f"data/demo_{demo}/{name}"][t] for t in steps]
                    np.testing.assert_array_equal(batch[name][row], expected)
        return [demo * STEPS + step for demo, step in found]

    return one_epoch_of(range(DEMOS * STEPS), places)


def scans(folder: pathlib.Path) -> pathlib.Path:
    """As fastMRI stores single-coil knees. A target starts with the number of its slice."""

    def write(path: pathlib.Path) -> None:
        import h5py

        path.mkdir()
        rng = np.random.default_rng(0)
        for n in range(SCANS):
            with h5py.File(path / f"file{n}.h5", "w") as file:
                file["kspace"] = rng.random((SLICES, HEIGHT, 2 * WIDTHS[n % 2]), "f4").view("c8")
                targets = rng.random((SLICES, 320, 320), "f4")
                targets[:, 0, 0] = n * SLICES + np.arange(SLICES)
                file["reconstruction_esc"] = targets

    return made(folder / "scans", write)


def slices(folder: pathlib.Path, resources: Any) -> Any:
    import tfinputs

    return tfinputs.HDF5(scans(folder), resources=resources)


def _slice(folder: pathlib.Path, index: int) -> dict[str, np.ndarray]:
    path, row = folder / f"file{index // SLICES}.h5", index % SLICES
    kspace = _dataset(path, "kspace")[row]
    if kspace.shape[1] < max(WIDTHS):
        kspace = np.pad(kspace, [(0, 0), (0, max(WIDTHS) - kspace.shape[1])])
    return {"kspace": kspace, "reconstruction_esc": _dataset(path, "reconstruction_esc")[row]}


def torch_slices(folder: pathlib.Path) -> Iterator[Any]:
    return _torch(functools.partial(_slice, scans(folder)), SCANS * SLICES, SLICE_BATCH)


def slices_checker(folder: pathlib.Path) -> Checker:
    def numbers(batch: Any) -> list[int]:
        import h5py

        found = batch["reconstruction_esc"][:, 0, 0].astype(int).tolist()
        for kspace, number in zip(batch["kspace"], found, strict=True):
            with h5py.File(scans(folder) / f"file{number // SLICES}.h5") as file:
                expected = file["kspace"][number % SLICES]
            width = expected.shape[1]
            assert np.array_equal(kspace[:, :width], expected) and not kspace[:, width:].any()
        return found

    return one_epoch_of(range(SCANS * SLICES), numbers)


def volumes(folder: pathlib.Path) -> pathlib.Path:
    """Smooth tissue with noise, as 12-bit counts, in the chunks that h5py chooses."""

    def write(path: pathlib.Path) -> None:
        import h5py

        path.mkdir()
        rng = np.random.default_rng(0)
        for n in range(VOLUMES):
            z, y, x = (np.sin(np.arange(size) / rng.uniform(5, 15)) for size in VOLUME)
            tissue = z[:, None, None] * y[:, None] * x
            raw = (2000 + 1000 * tissue + 30 * rng.standard_normal(VOLUME, "f4")).astype("u2")
            with h5py.File(path / f"{n}.h5", "w") as file:
                file.create_dataset("raw", data=raw, compression="gzip")
                file.create_dataset("label", data=(tissue > 0.5).astype("u1"), compression="gzip")
                file.attrs["number"] = n

    return made(folder / "volumes", write)


def patches(folder: pathlib.Path, resources: Any) -> Any:
    import tfinputs

    features = {"raw": "raw", "label": "label", "number": "@number"}
    whole = tfinputs.HDF5(volumes(folder), features=features, whole=True, resources=resources)
    return whole.patches(["raw", "label"], size=PATCH, count=PATCH_COUNT)


def _patch(folder: pathlib.Path, index: int) -> dict[str, Any]:
    number = index // PATCH_COUNT
    corner = np.random.default_rng().integers(np.subtract(VOLUME, PATCH) + 1)
    box = tuple(map(slice, corner, corner + PATCH))
    patch = {name: _dataset(folder / f"{number}.h5", name)[box] for name in ("raw", "label")}
    return {**patch, "corner": corner, "number": number}


def torch_patches(folder: pathlib.Path) -> Iterator[Any]:
    return _torch(functools.partial(_patch, volumes(folder)), VOLUMES * PATCH_COUNT, PATCH_BATCH)


def patches_checker(folder: pathlib.Path) -> Checker:
    def numbers(batch: Any) -> list[int]:
        import h5py

        for row, (number, corner) in enumerate(zip(batch["number"], batch["corner"], strict=True)):
            with h5py.File(volumes(folder) / f"{number}.h5") as file:
                for name in ("raw", "label"):
                    expected = file[name][tuple(map(slice, corner, corner + PATCH))]
                    assert np.array_equal(batch[name][row], expected)
        return batch["number"].tolist()

    return one_epoch_of(list(range(VOLUMES)) * PATCH_COUNT, numbers)


WORKLOADS = [
    Workload(
        "structure-windows",
        f"Windows of 2 frames of {SIDE} x {SIDE} and {HORIZON} actions, batch {WINDOW_BATCH}",
        demos,
        _contenders(windows, torch_windows, WINDOW_BATCH),
        checker=windows_checker,
        targets=[Ratio(3, over=["PyTorch DataLoader"])],
    ),
    Workload(
        "structure-slices",
        f"Complex slices of {HEIGHT} x {WIDTHS[0]} or {WIDTHS[1]}, batch {SLICE_BATCH}",
        scans,
        _contenders(slices, torch_slices, SLICE_BATCH),
        checker=slices_checker,
        targets=[Ratio(3, over=["PyTorch DataLoader"])],
    ),
    Workload(
        "structure-patches",
        f"Patches of {' x '.join(map(str, PATCH))} from gzip volumes, batch {PATCH_BATCH}",
        volumes,
        _contenders(patches, torch_patches, PATCH_BATCH),
        checker=patches_checker,
        targets=[Ratio(2, over=["PyTorch DataLoader"])],
    ),
]
