"""Torch models: capture, patching and small transformers."""
