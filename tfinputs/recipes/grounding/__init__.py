"""Phrase grounding from region features in HDF5, and word embeddings from text."""

from tfinputs.recipes.grounding.embeddings import load_word_embeddings
from tfinputs.recipes.grounding.loader import DataLoader
from tfinputs.recipes.grounding.source import PhraseRegions

__all__ = ["DataLoader", "PhraseRegions", "load_word_embeddings"]
