"""How rows of cells become samples, for all the formats that are tables."""
