"""From bytes to cells, knowing nothing of GPUs."""
