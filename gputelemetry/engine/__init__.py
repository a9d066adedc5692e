"""Run the declared metrics over sorted slices: segments, reduce, merge, finish. It names no metric."""
