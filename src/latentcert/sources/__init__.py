"""What users bring: files, prompts, episodes and environments."""
