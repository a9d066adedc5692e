"""The one table of counter names, units and limits, for every reader.

Names are compared in lower case and without anything but letters and digits.
"""

from typing import NamedTuple

MIB = 2**20

# The size of each unit, in the unit of our own column.
FRACTION = {"%": 0.01, "pct": 0.01, "percent": 0.01, "ratio": 1.0, "fraction": 1.0, "frac": 1.0}
# GPU tools write MB and GB for memory that they count in MiB and GiB.
MEMORY = {
    **dict.fromkeys(("b", "byte", "bytes"), 1 / MIB),
    **dict.fromkeys(("kb", "kib"), 1 / 1024),
    **dict.fromkeys(("mb", "mib"), 1.0),
    **dict.fromkeys(("gb", "gib"), 1024.0),
}
POWER = {"w": 1.0, "watt": 1.0, "watts": 1.0, "mw": 1e-3, "milliwatts": 1e-3, "kw": 1e3}
ENERGY = {"j": 1.0, "joules": 1.0, "mj": 1e-3, "millijoules": 1e-3, "kj": 1e3, "wh": 3600.0, "kwh": 3.6e6}
TEMPERATURE = dict.fromkeys(("c", "degc", "celsius"), 1.0)
FREQUENCY = {"mhz": 1.0, "ghz": 1e3, "khz": 1e-3, "hz": 1e-6}
_BYTES = {"b": 1.0, "bytes": 1.0, "kb": 1e3, "kib": 1024.0, "mb": 1e6, "mib": MIB, "gb": 1e9, "gib": 2.0**30}
RATE = {
    **{unit + per: size for unit, size in _BYTES.items() for per in ("s", "sec", "persec", "persecond")},
    "bytes": 1.0,  # DCGM's name for a rate
}


class Counter(NamedTuple):
    """`names` gives each spelling the size of its usual unit, or None where only the values can tell."""

    units: dict[str, float]
    least: float
    most: float
    names: dict[str, float | None]


def _spelled(names: str, scale: float | None = 1.0) -> dict[str, float | None]:
    return dict.fromkeys(names.split(), scale)


def _fraction(ratios: str = "", percents: str = "", either: str = "") -> Counter:
    # DCGM's ratios overshoot 1 by a few percent.
    return Counter(FRACTION, 0, 1.1, _spelled(ratios) | _spelled(percents, 0.01) | _spelled(either, None))


def _pipe(pipe: str, abbreviation: str, also: str = "") -> Counter:
    return _fraction(f"{pipe}active pipe{pipe}active {abbreviation}", either=f"{pipe} {pipe}util {pipe}activity {also}")


def _memory(names: str) -> Counter:
    return Counter(MEMORY, 0, 2**21, _spelled(names))


def _rate(link: str, way: str, abbreviation: str) -> Counter:
    return Counter(RATE, 0, 1e13, _spelled(f"{link}{way} {way}{link} {abbreviation}"))


COUNTERS = {
    "gpu_util": _fraction(
        percents="gpuutilization utilizationgpu gputl",
        either="gpuutil util utilization utilisation gpuutilisation gpuusage gpuload",
    ),
    "mem_util": _fraction(
        percents="memcopyutilization memcopyutil utilizationmemory mcutl",
        either="memutil memutilization memoryutil memoryutilization",
    ),
    "gr_active": _fraction("gractive grengineactive gract", either="grengineutil graphicsutil"),
    "sm_active": _fraction("smactive smact", either="smutil smactivity"),
    "sm_occupancy": _fraction("smoccupancy smocc", either="occupancy"),
    "dram_active": _fraction("dramactive drama", either="dram dramutil dramactivity"),
    "fp64_active": _pipe("fp64", "fp64a"),
    "fp32_active": _pipe("fp32", "fp32a"),
    "fp16_active": _pipe("fp16", "fp16a"),
    "tensor_active": _pipe("tensor", "tenso", also="tensorcoreutilization"),
    "hbm_used_mib": _memory("hbmused fbused fbusd memused memoryused usedmemory vramused framebuffermemused"),
    "hbm_total_mib": _memory("hbmtotal fbtotal fbttl memtotal memorytotal totalmemory vramtotal"),
    # Read only to work out the capacity where no total is given.
    "hbm_free_mib": _memory("hbmfree fbfree fbfre memfree memoryfree freememory vramfree"),
    "power_w": Counter(
        POWER,
        0,
        3000,
        _spelled(
            "power powerusage powerdraw pwr boardpower powerconsumption powerdrawaverage"
            " powerdrawinstant powerusageinstant powinst boardpowerraw"
        ),
    ),
    # The upper limit is DCGM's sentinel of 2**47 mJ, so that it is caught after conversion to joules too.
    "energy_j": Counter(
        ENERGY,
        0,
        1.4e11,
        _spelled("totalenergyconsumption totec", 1e-3) | _spelled("energy totalenergy", None),
    ),
    "gpu_temp_c": Counter(TEMPERATURE, -60, 200, _spelled("temp temperature temperaturegpu tmptr gtemp")),
    # A card without this sensor reports 0.
    "mem_temp_c": Counter(
        TEMPERATURE, 0.5, 200, _spelled("memtemp memorytemp memorytemperature temperaturememory mmtmp mtemp")
    ),
    "sm_clock_mhz": Counter(FREQUENCY, 0, 10_000, _spelled("smclock smclocks smclk clockssm clockscurrentsm")),
    "throttle_reasons": Counter(
        {},
        0,
        2**24,
        _spelled(
            "throttlereasons clockthrottlereasons clockseventreasons currentclockthrottlereasons"
            " currentclockseventreasons dvcctr clocksthrottlereasonsactive clockseventreasonsactive"
        ),
    ),
    "nvlink_tx_bytes_s": _rate("nvlink", "tx", "nvltx"),
    "nvlink_rx_bytes_s": _rate("nvlink", "rx", "nvlrx"),
    "pcie_tx_bytes_s": _rate("pcie", "tx", "pcitx"),
    "pcie_rx_bytes_s": _rate("pcie", "rx", "pcirx"),
}

# nvidia-smi can also give each throttle reason a column of its own.
THROTTLE_BITS = {
    "gpuidle": 0x1,
    "applicationsclockssetting": 0x2,
    "swpowercap": 0x4,
    "hwslowdown": 0x8,
    "syncboost": 0x10,
    "swthermalslowdown": 0x20,
    "hwthermalslowdown": 0x40,
    "hwpowerbrakeslowdown": 0x80,
}

# Microseconds in each unit of time.
TIME_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1e6),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e3),
    **dict.fromkeys(("us", "microseconds"), 1.0),
    **dict.fromkeys(("ns", "nanoseconds"), 1e-3),
    **dict.fromkeys(("min", "minutes"), 6e7),
}

# The columns that are not counters, each with its spellings in order of preference.
ROLES = {
    "time": "time timestamp datetime ts epoch unixtime epochtime sampletime t elapsed elapsedtime relativetime"
    " flooredrelativetime",
    "date": "date day",
    "microseconds": "timeusec",
    "node": "node hostname host producername producer nodename nodeid kubernetesnode",
    "instance": "instance",
    "gpu": "gpuid gpu gpuindex gpuidx gpunum deviceid deviceindex device entity",
    "index": "index idx",
    "gpu_uuid": "gpuuuid uuid",
    "pci_bus_id": "pcibusid busid",
    "gpu_minor": "gpuminor minornumber",
    "mig_id": "gpuiid gpuinstanceid migid gi",
    "mig_profile": "gpuiprofile migprofile",
    "gpu_model": "gpumodel modelname gpuname devicename dvnam name",
    "job_id": "jobid slurmjobid hpcjob",
    "phase": "phase",
    # Only in a table with a row for each reading.
    "metric": "metricname metric series counter field",
    "value": "value",
    "unit": "unit units",
    "labels": "labels labelsraw tags",
}
ONE_READING_ROLES = ("metric", "value", "unit", "labels")
