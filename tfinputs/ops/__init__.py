"""Ops: `op(batch, seeds)` in TensorFlow, on a whole batch."""
