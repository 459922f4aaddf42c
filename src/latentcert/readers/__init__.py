"""The one place where users' tables and arrays are read."""
