"""Capture and patching of Hugging Face language models."""
