"""Run a plan: fold its terms over segments of rows in numpy, merge the partial results, and finish the jobs."""
