"""The checks of each closure claim, from evidence rows."""

HEADLINE_PARTS = ("state_available", "one_step", "composition")
