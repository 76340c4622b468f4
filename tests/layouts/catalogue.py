"""Data as labs store it, written by their own libraries at a small size.

Each layout has a function that writes its files, the lines that a user writes to read them from a
folder or a URL, and the examples that its own library reads.
"""

import csv
import dataclasses
import io
from collections.abc import Callable

import h5py
import netCDF4
import numpy as np
import pytest
from PIL import Image

import tfinputs
from tfinputs import HDF5, ops

rng = np.random.default_rng


@dataclasses.dataclass(frozen=True)
class Layout:
    write: Callable
    source: Callable
    expected: Callable
    ops: tuple = ()
    tolerance: float = 0


def each_file(folder, pattern):
    for path in sorted(folder.glob(pattern), key=lambda path: (len(path.name), path.name)):
        with h5py.File(path) as file:
            yield path, file


def clipped(array, rows):
    return array[np.clip(rows, 0, len(array) - 1)]


def write_fastmri(folder):
    lines = ["File;Tear", ""]
    for n in range(8):
        with h5py.File(folder / f"file{1000 + n}.h5", "w") as file:
            shape = (2 + n % 3, 2, 6, 4 + 2 * (n % 2))
            file["kspace"] = (rng(n).random(shape) + 1j * rng(n).random(shape)).astype("c8")
            file["reconstruction_rss"] = rng(n).random((shape[0], 4, 4), "f4")
            file["ismrmrd_header"] = "<ismrmrdHeader/>"
            file.attrs.update(acquisition="CORPD_FBK", max=0.5, patient_id=f"{n // 2:03}f")
        lines.insert(2, f"file{1000 + n};{n % 3}")
    (folder / "labels.csv").write_text("\r\n".join(lines), "utf-8-sig")


def fastmri(root):
    features = {"kspace": "kspace", "target": "reconstruction_rss", "patient": "@patient_id"}
    slices = HDF5(f"{root}/file*.h5", features=features).with_origin()
    return slices.join(f"{root}/labels.csv", on={"origin/file": "file"})


def read_fastmri(folder):
    with (folder / "labels.csv").open(encoding="utf-8-sig") as text:
        labels = {row["File"]: int(row["Tear"]) for row in csv.DictReader(text, delimiter=";")}
    for path, file in each_file(folder, "*.h5"):
        for row, kspace in enumerate(file["kspace"]):
            yield {
                "kspace": kspace,
                "target": file["reconstruction_rss"][row],
                "patient": file.attrs["patient_id"].encode(),
                "origin/file": path.name.encode(),
                "origin/row": row,
                "Tear": labels[path.stem],
            }


def write_volumes(folder):
    for n, shape in enumerate([(8, 12, 11), (6, 8, 8), (9, 8, 16)]):
        with h5py.File(folder / f"volume{n}.h5", "w") as file:
            raw = rng(n).random((2, *shape), "f4")
            file.create_dataset("raw", data=raw, chunks=(1, 4, 5, 4), compression="gzip")
            file.create_dataset("label", data=(raw[0] > 0.99).astype("u1"), compression="gzip")


def volumes(root):
    return HDF5(f"{root}/volume*.h5", features=["raw", "label"], whole=True).with_origin()


def tiles(root):
    return volumes(root).tiles(["raw", "label"], size=(6, 8, 8), stride=(4, 6, 6))


def read_tiles(folder):
    for path, file in each_file(folder, "*.h5"):
        depths, heights, widths = (
            [*range(0, whole - size, stride), whole - size]
            for whole, size, stride in zip(file["label"].shape, (6, 8, 8), (4, 6, 6), strict=True)
        )
        for z, y, x in ((z, y, x) for z in depths for y in heights for x in widths):
            box = np.s_[..., z : z + 6, y : y + 8, x : x + 8]
            cut = {name: file[name][box] for name in ("raw", "label")}
            yield {**cut, "corner": [z, y, x], "origin/file": path.name.encode()}


def write_robomimic(folder):
    with h5py.File(folder / "demos.hdf5", "w") as file:
        for n in range(12):
            demo, steps = file.create_group(f"data/demo_{n}"), 2 + n * 5 % 4
            demo["actions"] = rng(n).uniform(-1, 1, (steps, 7))
            demo["obs/agentview_image"] = rng(n).integers(256, size=(steps, 4, 4, 3), dtype="u1")
            demo.attrs["num_samples"] = steps
        file["mask/train"] = np.array([f"demo_{n}" for n in (0, 2, 3, 10, 11)], "S")
        file["mask/valid"] = np.array([f"demo_{n}" for n in (1, 9)], "S")


def robomimic(root):
    features = {"image": "obs/agentview_image", "action": "actions"}
    steps = HDF5(f"{root}/demos.hdf5", features=features, parts="mask/train")
    return steps.windows({"image": [-1, 0], "action": range(4)}, pad="edge")


def read_robomimic(folder):
    for _, file in each_file(folder, "*.hdf5"):
        for name in file["mask/train"].asstr():
            images, actions = (
                file["data"][name][key][:] for key in ("obs/agentview_image", "actions")
            )
            for t in range(len(actions)):
                yield {
                    "image": clipped(images, [t - 1, t]),
                    "action": clipped(actions, t + np.arange(4)),
                    "_valid_action": t + np.arange(4) < len(actions),
                }


def write_libero(folder):
    for task in range(2):
        with h5py.File(folder / f"task{task}_demo.hdf5", "w") as file:
            for n in range(11):
                demo, steps = file.create_group(f"data/demo_{n}"), 2 + (n + task) % 3
                demo["actions"] = rng([n, task]).uniform(-1, 1, (steps, 7))
                demo["obs/agentview_rgb"] = rng(n).integers(256, size=(steps, 4, 4, 3), dtype="u1")
            file["data"].attrs["problem_info"] = f"open drawer {task}"


def libero(root):
    features = {"image": "obs/agentview_rgb", "action": "actions", "task": "/data/@problem_info"}
    steps = HDF5(f"{root}/*_demo.hdf5", features=features, parts="data/demo_*")
    return steps.windows({"action": [0, 1], "goal": {"of": "image", "at": 2}})


def read_libero(folder):
    for _, file in each_file(folder, "*.hdf5"):
        for demo in (file[f"data/demo_{n}"] for n in range(11)):
            images, task = demo["obs/agentview_rgb"], file["data"].attrs["problem_info"].encode()
            for t in range(len(images) - 2):
                actions = demo["actions"][t : t + 2]
                yield {"image": images[t], "goal": images[t + 2], "action": actions, "task": task}


def jpeg(seed):
    ramp = np.linspace(0, 1, 16 * 24).reshape(16, 24, 1) * rng(seed).integers(256, size=3)
    Image.fromarray(ramp.astype("u1")).save(file := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return file.getvalue()


def write_aloha(folder):
    for n in (0, 2, 10):
        files = [jpeg([n, t]) for t in range(4 + n % 3)]
        padded = [list(file.ljust(max(map(len, files)), b"\0")) for file in files]
        with h5py.File(folder / f"episode_{n}.hdf5", "w") as file:
            shape = (1, len(padded[0]))
            file.create_dataset("observations/images/top", data=padded, dtype="u1", chunks=shape)
            file["observations/qpos"], file["action"] = rng(n).random((2, len(files), 14), "f4")
            file["compress_len"] = np.array([list(map(len, files))], "f4")
            file.attrs.update(sim=False, compress=True)


def aloha(root):
    features = {"top": "observations/images/top", "qpos": "observations/qpos", "action": "action"}
    steps = HDF5(f"{root}/episode_*.hdf5", features=features)
    return steps.windows({"top": [0, 1], "action": range(3)}, pad="zero")


def read_aloha(folder):
    for _, file in each_file(folder, "*.hdf5"):
        frames = [
            np.asarray(Image.open(io.BytesIO(row))) for row in file["observations/images/top"]
        ]
        frames.append(np.zeros_like(frames[0]))
        actions = np.pad(file["action"], [(0, 2), (0, 0)])
        for t, qpos in enumerate(file["observations/qpos"]):
            yield {"top": frames[t : t + 2], "qpos": qpos, "action": actions[t : t + 3]}


def write_rlds(folder):
    from tests.tfds.datasets import F, prepare

    step = {
        "observation": {"image": F.Image(shape=(4, 5, 3), encoding_format="png")},
        "action": F.Tensor(shape=(2,), dtype=np.float32),
        "instruction": F.Text(),
        "is_last": np.bool_,
    }

    def episode(n, count):
        steps = [
            {
                "observation": {"image": rng([n, t]).integers(256, size=(4, 5, 3), dtype="u1")},
                "action": np.float32([n, t]),
                "instruction": f"task {n}",
                "is_last": t == count - 1,
            }
            for t in range(count)
        ]
        return {"steps": steps, "episode_metadata": {"id": n}}

    episodes = [episode(n, count) for n, count in enumerate([5, 1, 4, 7, 3])]
    features = {"steps": F.Dataset(step), "episode_metadata": {"id": np.int64}}
    prepare(folder, "robot", features, {"train": episodes}, shards=2)


def rlds(root):
    episodes = tfinputs.TFDS("robot", data_dir=root)
    return episodes.windows({"steps/observation/image": [-1, 0], "steps/action": range(2)})


def read_rlds(folder):
    import tensorflow_datasets as tfds

    config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    builder = tfds.builder_from_directory(folder / "robot" / "1.0.0")
    for episode in builder.as_dataset("train", read_config=config):
        steps = list(episode["steps"].as_numpy_iterator())
        for before, now, after in zip(steps, steps[1:], steps[2:], strict=False):
            yield {
                "steps/observation/image": [s["observation"]["image"] for s in (before, now)],
                "steps/action": [now["action"], after["action"]],
                "steps/instruction": now["instruction"],
                "episode_metadata/id": episode["episode_metadata"]["id"].numpy(),
            }


YEARS = (2019, 2020, 2021)
WEATHER = {"t2m": [-1, 0], "future": {"of": "t2m", "at": [1, 3]}}


def temperatures(year):
    """Returns a year's values, some of them missing, and a packing that fits only those."""
    values = 250 + year % 7 * rng(year).uniform(0, 9, (5 + year % 2, 3, 4))
    values[1, 2, 3] = np.nan
    low, high = np.nanmin(values), np.nanmax(values)
    return values, {"scale_factor": (high - low) / 60000, "add_offset": (high + low) / 2}


def write_netcdf(folder):
    for year in YEARS:
        values, packing = temperatures(year)
        with netCDF4.Dataset(folder / f"{year}.nc", "w") as file:
            for name, size in (("time", None), ("latitude", 3), ("longitude", 4)):
                file.createDimension(name, size)
                file.createVariable(name, "i4", name)[:] = np.arange(size or len(values))
            variable = file.createVariable(
                "t2m", "i2", list(file.dimensions), fill_value=-year - 30000
            )
            variable.setncatts(packing)
            variable[:] = np.ma.array(np.nan_to_num(values, nan=250), mask=np.isnan(values))


def netcdf(root):
    return HDF5(f"{root}/*.nc", features=["t2m"]).windows(WEATHER, across=True)


def weather_windows(years):
    values = np.concatenate(years)
    assert np.isnan(values).sum() == len(YEARS)
    for t in range(1, len(values) - 3):
        yield {"t2m": values[t - 1 : t + 1], "future": values[[t + 1, t + 3]]}


def read_netcdf(folder):
    years = []
    for year in YEARS:
        with netCDF4.Dataset(folder / f"{year}.nc") as file:
            years.append(file["t2m"][:].filled(np.nan))
    return weather_windows(years)


def write_zarr(folder):
    xarray = pytest.importorskip("xarray")
    pytest.importorskip("zarr")
    for year in YEARS:
        values, packing = temperatures(year)
        stored = {**packing, "dtype": "i2", "_FillValue": -year - 30000, "chunks": (2, 3, 4)}
        data = xarray.Dataset({"t2m": (("time", "latitude", "longitude"), values)})
        data.to_zarr(folder / f"{year}.zarr", encoding={"t2m": stored}, zarr_format=2)


def zarr_years(root):
    import xarray

    stores = [f"{root}/{year}.zarr" for year in YEARS]
    if root.startswith("s3://"):  # With the endpoint and the keys of the `bucket` fixture.
        import obstore
        import zarr

        if not hasattr(zarr.storage, "ObjectStore"):
            pytest.skip("needs Zarr 3")
        stores = [zarr.storage.ObjectStore(obstore.store.from_url(url)) for url in stores]
    years = [tfinputs.Arrays(xarray.open_zarr(store, chunks=None)) for store in stores]
    return tfinputs.Mixture(years).windows(WEATHER, across=True)


def read_zarr(folder):
    import zarr

    years = []
    for array in (zarr.open(folder / f"{year}.zarr" / "t2m", mode="r") for year in YEARS):
        values = array[:] * array.attrs["scale_factor"] + array.attrs["add_offset"]
        years.append(np.where(array[:] == array.fill_value, np.nan, values))
    return weather_windows(years)


def write_h5ad(folder):
    anndata = pytest.importorskip("anndata")
    import pandas as pd
    from scipy import sparse

    for n, kinds in enumerate([["T", "B"], ["NK", "T"]]):
        counts = rng(n).poisson(0.4, (9, 12)).astype("f4")
        obs = pd.DataFrame({"cell_type": pd.Categorical(kinds * 4 + ["T"])}, list("abcdefghi"))
        with anndata.settings.override(allow_write_nullable_strings=True):
            anndata.AnnData(sparse.csr_matrix(counts), obs=obs).write_h5ad(folder / f"{n}.h5ad")


def h5ad(root):
    return HDF5(f"{root}/*.h5ad", features={"x": "X", "label": "obs/cell_type"})


def read_h5ad(folder):
    import anndata

    for cells in map(anndata.read_h5ad, sorted(folder.glob("*.h5ad"))):
        for x, kind in zip(cells.X.toarray(), cells.obs["cell_type"], strict=True):
            yield {"x": x, "label": ["B", "NK", "T"].index(kind)}


def write_stead(folder):
    lines = ["trace_name,magnitude"]
    with h5py.File(folder / "merge.hdf5", "w") as file:
        for n in range(10, 31):
            trace = file.create_dataset(f"data/B{n}.PB_EV", data=rng(n).random((30, 3), "f4"))
            trace.attrs["trace_category"] = "earthquake_local" if n % 3 else "noise"
            lines.insert(1, f"B{n}.PB_EV,{n / 8}")
    (folder / "merge.csv").write_text("\n".join(lines))


def stead(root):
    features = {"x": ".", "label": "@trace_category"}
    traces = HDF5(f"{root}/merge.hdf5", features=features, parts="data/*", whole=True)
    return traces.with_origin().join(f"{root}/merge.csv", on={"origin/part": "trace_name"})


def read_stead(folder):
    for _, file in each_file(folder, "*.hdf5"):
        for name, trace in file["data"].items():
            label = trace.attrs["trace_category"].encode()
            yield {"x": trace[:], "label": label, "magnitude": int(name[1:3]) / 8}


def write_pcam(folder):
    with h5py.File(folder / "train_x.h5", "w") as file:
        file["x"] = rng(0).integers(256, size=(22, 6, 6, 3), dtype="u1")
    with h5py.File(folder / "train_y.h5", "w") as file:
        file["y"] = rng(0).integers(2, size=(22, 1, 1, 1), dtype="u1")
    rows = [f"{n},{n * 96},slide_{n // 4}" for n in range(22)]
    (folder / "train_meta.csv").write_text("\n".join([",coord_x,wsi", *rows]))


def pcam(root):
    patches = HDF5(f"{root}/train_x.h5").join(HDF5(f"{root}/train_y.h5"))
    return patches.join(f"{root}/train_meta.csv")


def read_pcam(folder):
    with h5py.File(folder / "train_x.h5") as images, h5py.File(folder / "train_y.h5") as labels:
        for n, (x, y) in enumerate(zip(images["x"], labels["y"], strict=True)):
            yield {"x": x, "y": y, "wsi": b"slide_%d" % (n // 4)}


LAYOUTS = {
    "fastMRI": Layout(write_fastmri, fastmri, read_fastmri),
    "U-Net": Layout(write_volumes, tiles, read_tiles),
    "robomimic": Layout(write_robomimic, robomimic, read_robomimic),
    "LIBERO": Layout(write_libero, libero, read_libero),
    # JPEG decoders may round differently.
    "ALOHA": Layout(write_aloha, aloha, read_aloha, (ops.DecodeImage("top"),), tolerance=4),
    "RLDS": Layout(write_rlds, rlds, read_rlds),
    "netCDF": Layout(write_netcdf, netcdf, read_netcdf, tolerance=1e-9),
    "Zarr": Layout(write_zarr, zarr_years, read_zarr, tolerance=1e-9),
    "h5ad": Layout(write_h5ad, h5ad, read_h5ad),
    "STEAD": Layout(write_stead, stead, read_stead),
    "PCam": Layout(write_pcam, pcam, read_pcam),
}
