"""Alchemy: containers that are emptied and filled, told as prompts."""
