"""Studies: which tricks help on the data at hand, with intervals that can be trusted."""
