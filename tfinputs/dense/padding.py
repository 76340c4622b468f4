"""Which positions of a dense batch in NumPy are padding."""

from tfinputs.dense.arrays import padding_of as padding_of
