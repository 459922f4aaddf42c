"""The small transformers that the learned worlds train."""
