"""Run the declared metrics over sorted slices, each with a margin of its neighbours' rows. It names no metric."""
