"""Turn rows of cells into samples, for all the formats that are tables."""
