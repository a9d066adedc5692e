"""Live traces."""
