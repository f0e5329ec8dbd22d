"""CSV files: their cells, what their columns mean, and the files that they name."""
