"""What a line of tegrastats says. The patterns serve both Python's `re` and polars, and each has one group."""

import re

from gputelemetry.readers.trace_format import Values

BOARD_NOTE = "on a Jetson, power and memory are the whole board's, the CPU's share included, and not the GPU's alone."

START = r"\bRAM\s+\d+/\d+\s?MB"
# Each column's pattern, and the size of its unit. Every pattern reaches past its number, so a cut one never matches.
COUNTERS = {
    "gpu_util": (r"\bGR3D(?:_FREQ)?\s+(\d+)%", 0.01),
    # Without root, tegrastats leaves the clock out and prints 0% under any load.
    "mem_util": (r"\bEMC(?:_FREQ)?\s+(\d+)%@", 0.01),
    "hbm_used_mib": (r"\bRAM\s+(\d+)/", 1.0),
    "hbm_total_mib": (r"\bRAM\s+\d+/(\d+)\s?MB", 1.0),
    # A GPU that is powered down reads -256.
    "gpu_temp_c": (r"\b(?:GPU|gpu)@(\d+(?:\.\d+)?|-\d\d?(?:\.\d+)?)C", 1.0),
    "sm_clock_mhz": (r"\bGR3D(?:_FREQ)?\s+(?:\d+%)?@\[?(\d+)[\s,\]]", 1.0),
}
# The rails that add up to the board's power, in mW. The first set that a line has whole is used.
RAIL_SETS = (
    ("VDD_IN",),  # TX2, Xavier NX, Orin Nano, Orin NX
    ("VIN",),  # Thor
    ("POM_5V_IN",),  # Nano
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),  # AGX Orin; VDDQ_VDD2_1V8AO is a part of the last
    ("GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"),  # AGX Xavier
)


def rail_pattern(rail: str) -> str:
    """Give the pattern for a rail's present power, which is printed before its mean so far."""
    return rf"\b{rail}\s+(\d+)(?:mW)?/"


def parse(line: str) -> Values | None:
    """Give the counters in one line of tegrastats, or None if it is not such a line.

    >>> parse("RAM 900/3964MB (lfb 9x4MB) GR3D_FREQ 50% POM_5V_IN 2500/2000")
    {'gpu_util': 0.5, 'hbm_used_mib': 900.0, 'hbm_total_mib': 3964.0, 'power_w': 2.5}
    """
    if not re.search(START, line):
        return None
    values = {
        column: float(found[1]) * scale
        for column, (pattern, scale) in COUNTERS.items()
        if (found := re.search(pattern, line))
    }
    for rails in RAIL_SETS:
        milliwatts = [float(found[1]) for rail in rails if (found := re.search(rail_pattern(rail), line))]
        if len(milliwatts) == len(rails):
            return values | {"power_w": sum(milliwatts) / 1000}
    return values
