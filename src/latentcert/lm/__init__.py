"""Capturing and patching the activations of a Hugging Face language model."""
