"""Simulate a seeded, Perlmutter-like machine whose truth is known. Everything that it writes is simulated."""

from gputelemetry.simulate.machine import Machine

__all__ = ["Machine"]
