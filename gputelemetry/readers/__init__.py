"""Samples from files, frames and servers. `dispatch` picks one of the `formats`; the other modules serve them all."""
