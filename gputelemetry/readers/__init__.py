"""A module per format, each with `sniff` and `read`, over one table of counter names, units and limits."""
