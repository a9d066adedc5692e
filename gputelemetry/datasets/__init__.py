"""A trace and a store behind one protocol, which alone chooses between the history and the samples."""
