"""The few public functions. `latentcert` exports them; nothing else is promised."""
