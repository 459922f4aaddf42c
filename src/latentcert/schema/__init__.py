"""Types shared by every layer. Nothing here decides anything."""
