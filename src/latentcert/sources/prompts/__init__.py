"""A table of prompts, read by a Hugging Face causal language model."""
