"""What a store remembers of its samples: partials, the jobs' rows and `gpu_hours`. docs/history.md has the design."""
