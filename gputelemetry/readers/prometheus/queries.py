"""The PromQL selectors that find dcgm-exporter's series."""

import json
import re
from collections.abc import Sequence

from gputelemetry.core.counters import COUNTERS
from gputelemetry.readers.headers import ColumnMap

# Each field that we use, by its name up to DCGM 4.5, its name since, and the exporter's legacy name.
DEVICE_FIELDS = (
    "GPU_UTIL GPU_UTIL_RATIO MEM_COPY_UTIL FB_USED FB_FREE FB_TOTAL POWER_USAGE BOARD_POWER_WATTS POWER_USAGE_INSTANT"
    " BOARD_POWER_RAW_WATTS TOTAL_ENERGY_CONSUMPTION GPU_TEMP GPU_TEMP_CELSIUS MEMORY_TEMP MEMORY_TEMP_CELSIUS SM_CLOCK"
    " CLOCK_THROTTLE_REASONS CLOCKS_EVENT_REASONS"
)
PROFILING_FIELDS = (
    "GR_ENGINE_ACTIVE GR_ENGINE_UTIL_RATIO SM_ACTIVE SM_UTIL_RATIO SM_OCCUPANCY SM_OCCUPANCY_RATIO DRAM_ACTIVE"
    " DRAM_UTIL_RATIO PIPE_TENSOR_ACTIVE TENSOR_UTIL_RATIO PIPE_FP64_ACTIVE FP64_UTIL_RATIO PIPE_FP32_ACTIVE"
    " FP32_UTIL_RATIO PIPE_FP16_ACTIVE FP16_UTIL_RATIO PCIE_TX_BYTES PCIE_RX_BYTES NVLINK_TX_BYTES NVLINK_RX_BYTES"
)
LEGACY_TAGS = (
    "gpu_utilization mem_copy_utilization fb_used fb_free fb_total power_usage total_energy_consumption gpu_temp"
    " memory_temp sm_clock"
)
_HOST_LABELS = ("node", "Hostname", "hostname", "host", "instance")  # in the order in which the reader prefers them


def selectors(matchers: str, hosts: Sequence[str], mapped: ColumnMap, mapped_labels: Sequence[str]) -> list[str]:
    """Selectors that together find each wanted series once.

    A range selector cannot say "this label or that", so with `hosts` there is one for each label that may name them.
    """
    prefixes = {"DCGM_FI_DEV": DEVICE_FIELDS, "DCGM_FI_PROF": PROFILING_FIELDS, "DCGM": LEGACY_TAGS}
    names = [f"{prefix}_({fields.replace(' ', '|')})" for prefix, fields in prefixes.items()]
    names += [_literal(name) for name, column in mapped.items() if column and column.meaning in COUNTERS]
    common = [_matches("__name__", f"(?i){'|'.join(names)}"), *filter(None, [matchers])]
    if not hosts:
        return [f"{{{','.join(common)}}}"]
    any_host = f"({'|'.join(map(_literal, hosts))})([.:].*)?"
    labels = list(dict.fromkeys([*mapped_labels, *_HOST_LABELS]))
    return [
        "{" + ",".join([*common, *(f'{other}=""' for other in labels[:at]), _matches(label, any_host)]) + "}"
        for at, label in enumerate(labels)
    ]


def _matches(label: str, pattern: str) -> str:
    return f"{label}=~{json.dumps(pattern)}"


def _literal(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
