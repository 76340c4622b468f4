"""Video clips from one HDF5 file, in the layout of VideoGPT's `HDF5Dataset`."""

from tfinputs.recipes.video.clips import Clips
from tfinputs.recipes.video.dataset import HDF5Dataset
from tfinputs.recipes.video.frames import preprocess
from tfinputs.recipes.video.writer import write_videos

__all__ = ["Clips", "HDF5Dataset", "preprocess", "write_videos"]
