"""The checks of each closure claim, from evidence rows."""
