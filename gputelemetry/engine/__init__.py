"""Run any plan of metrics over sorted slices of samples, each with a margin of its neighbours' rows."""
