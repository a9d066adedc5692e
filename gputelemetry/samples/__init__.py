"""Sort and merge rows, take stock of their GPUs and labels, and work out each sample's span and step."""
