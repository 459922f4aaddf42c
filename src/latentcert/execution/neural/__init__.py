"""The networks of the execution certificate. All its work in torch is here."""
