"""Record live traces of a node's GPUs.

    collector, command ─ link ═ pipes ═ sampler ─► trace_file
                                           ▲
                        nvml, gpm, dcgm ───┴─── tegra

Sampling has a process of its own, so that nothing that goes wrong in it, or in the driver, reaches the user's work.
It imports neither polars nor numpy, which would take several times the memory of all the rest.
"""
