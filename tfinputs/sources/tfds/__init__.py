"""Prepared TensorFlow Datasets."""
