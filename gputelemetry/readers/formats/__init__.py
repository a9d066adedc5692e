"""A module for each format of samples. Most have `sniff`, which looks at the content, and `read`."""
