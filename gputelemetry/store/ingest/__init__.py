"""Read dumps into sorted slices, and commit them with their job records."""
