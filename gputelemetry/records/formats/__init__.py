"""A module for each form that job records come in. Each gives columns of text under the names that sacct uses."""
