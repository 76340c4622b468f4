"""The compiled module for images. The rest of the package is described in pyproject.toml."""

import glob

import setuptools

setuptools.setup(
    ext_modules=[
        setuptools.Extension(
            "tfinputs.dense._native",
            ["tfinputs/dense/native/module.c"],
            depends=sorted(glob.glob("tfinputs/dense/native/*.h")),
            # A fused multiply and add would round differently from TensorFlow. BUILD has the same.
            extra_compile_args=["-O3", "-ffp-contract=off"],
            optional=True,  # Without a compiler, TensorFlow decodes every image.
        )
    ]
)
