"""Estimate what another number of GPUs, or a power cap, would do to a job."""
