"""Scheduler records, host lists, and who held which GPU when."""
