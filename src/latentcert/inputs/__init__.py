"""Reading what users bring: arrays, tables, data sets and environments."""
