"""Where heavy work is done: one cached map, in this process, in local workers or on Ray."""
