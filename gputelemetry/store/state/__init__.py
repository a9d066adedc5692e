"""The files of one committed state of a store, and how each kind is read and written."""
