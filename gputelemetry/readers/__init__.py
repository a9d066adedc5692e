"""Samples from files, frames and servers. `dispatch` picks one of the `formats`; the rest is what those share."""
