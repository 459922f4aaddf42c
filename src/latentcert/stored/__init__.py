"""Every release's run folders and pickles, opened as plain data. Nothing here imports a rule."""
