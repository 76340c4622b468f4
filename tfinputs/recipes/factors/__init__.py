"""dSprites and 3D Shapes: one image for each combination of a few factors."""

from tfinputs.recipes.factors.datasets import (
    ColorDSprites,
    DSprites,
    NoisyDSprites,
    Shapes3D,
    get_named_ground_truth_data,
)

__all__ = ["ColorDSprites", "DSprites", "NoisyDSprites", "Shapes3D", "get_named_ground_truth_data"]
