"""Phrase grounding from region features in HDF5, and word embeddings from text."""

from tfinputs.recipes.grounding._embeddings import load_word_embeddings
from tfinputs.recipes.grounding._loader import DataLoader
from tfinputs.recipes.grounding._source import PhraseRegions

__all__ = ["DataLoader", "PhraseRegions", "load_word_embeddings"]
