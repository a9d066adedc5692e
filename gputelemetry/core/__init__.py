"""The shared vocabulary: errors, limits, settings, counters, hardware facts and executors."""
