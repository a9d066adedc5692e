"""Sort and merge rows, and take stock of the GPUs, labels and rates in them."""
