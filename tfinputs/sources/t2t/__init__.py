"""Tensor2Tensor folders, read without the tensor2tensor package."""
