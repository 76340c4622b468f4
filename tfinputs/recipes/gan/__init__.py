"""Images, noise and labels for a class-conditional GAN, from TFRecords of raw pixels."""

from tfinputs.recipes.gan.inputs import InputFunction
from tfinputs.recipes.gan.writer import write_shards

__all__ = ["InputFunction", "write_shards"]
