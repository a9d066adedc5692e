"""What we know of GPU models. The figures are those of data sheets and of public nvidia-smi logs."""

import re
from typing import NamedTuple


class Model(NamedTuple):
    hbm_mib: int
    power_limit_w: int


_MODELS = {
    "V100 SXM2 16GB": Model(16384, 300),
    "V100 SXM2 32GB": Model(32768, 300),
    "V100 PCIE 16GB": Model(16384, 250),
    "V100 PCIE 32GB": Model(32768, 250),
    "T4": Model(15360, 70),
    "A100 SXM4 40GB": Model(40960, 400),
    "A100 SXM4 80GB": Model(81920, 400),
    "A100 PCIE 40GB": Model(40960, 250),
    "A100 80GB PCIE": Model(81920, 300),
    "A30": Model(24576, 165),
    "A40": Model(46068, 300),
    "L4": Model(23034, 72),
    "L40S": Model(46068, 350),
    "H100 80GB HBM3": Model(81559, 700),
    "H100 PCIE": Model(81559, 350),
    "H100 NVL": Model(95830, 400),
    "H200": Model(143771, 700),
    "H200 NVL": Model(143771, 600),
    # The size in the first two names is the CPU's memory. The module's limit can be set from 450 to 1000 W.
    "GH200 480GB": Model(97871, 700),
    "GH200 120GB": Model(97871, 700),
    "GH200 144G HBM3E": Model(146831, 700),
    "B200": Model(183359, 1000),
}

_DESKTOP_SIZES_MIB = (4096, 6144, 8192, 11264, 12288, 20480, 49152)
KNOWN_SIZES_MIB = tuple(sorted({*(model.hbm_mib for model in _MODELS.values()), *_DESKTOP_SIZES_MIB}))


def find_model(name: str | None) -> Model | None:
    """Look up a whole model name, ignoring case, hyphens and the maker's prefix.

    >>> find_model("NVIDIA A100-SXM4-80GB")
    Model(hbm_mib=81920, power_limit_w=400)
    >>> find_model("NVIDIA H100") is None  # a product of its own, not short for another
    True
    """
    words = re.split(r"[\s_-]+", (name or "").upper().strip())
    return _MODELS.get(" ".join(word for word in words if word not in ("NVIDIA", "TESLA")))
