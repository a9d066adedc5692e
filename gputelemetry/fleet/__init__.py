"""The tables of a machine's study and of its GPUs' health, as data. `report` puts them in words."""
