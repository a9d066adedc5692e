"""Bytes to cells, knowing nothing of GPUs. Readers of samples, of job records and of training tables all stand on this.

`paths` finds files, and `source` opens them as UTF-8. `delimited`, `json_text` and `frames` give their cells, which
`spelling`, `numbers` and `times` interpret. `context` reports on a file while it is read.
"""
