"""The networks of the execution certificate. Only this package imports torch."""
