"""Small transformers trained on a finite world, observed at checkpoints."""
