"""The memory, power limit and peak rates of GPU models, from data sheets and public nvidia-smi logs."""

import re
from typing import NamedTuple


class Peaks(NamedTuple):
    """A GPU's dense TFLOP/s at its boost clock. A rate is None if the GPU has no such unit, or it is not published."""

    fp64: float
    fp32: float
    fp16: float | None
    tensor_fp64: float | None
    tensor_tf32: float | None
    tensor_fp16: float


class Model(NamedTuple):
    hbm_mib: int
    power_limit_w: int
    hbm_gb_s: int
    tflop_s: Peaks


_V100_SXM = Peaks(7.8, 15.7, 31.4, None, None, 125)
_V100_PCIE = Peaks(7.0, 14.0, 28, None, None, 112)
_A100 = Peaks(9.7, 19.5, 78, 19.5, 156, 312)
_HOPPER_SXM = Peaks(33.5, 66.9, 133.8, 66.9, 494.7, 989.4)
_HOPPER_NVL = Peaks(30, 60, 120, 60, 417.5, 835.5)

MODELS = {
    "V100 SXM2 16GB": Model(16384, 300, 900, _V100_SXM),
    "V100 SXM2 32GB": Model(32768, 300, 900, _V100_SXM),
    "V100 PCIE 16GB": Model(16384, 250, 900, _V100_PCIE),
    "V100 PCIE 32GB": Model(32768, 250, 900, _V100_PCIE),
    "T4": Model(15360, 70, 320, Peaks(0.25, 8.1, 16.2, None, None, 65)),
    "A100 SXM4 40GB": Model(40960, 400, 1555, _A100),
    "A100 SXM4 80GB": Model(81920, 400, 2039, _A100),
    "A100 PCIE 40GB": Model(40960, 250, 1555, _A100),
    "A100 80GB PCIE": Model(81920, 300, 1935, _A100),
    "A30": Model(24576, 165, 933, Peaks(5.2, 10.3, 41, 10.3, 82, 165)),
    "A40": Model(46068, 300, 696, Peaks(0.58, 37.4, 37.4, None, 74.8, 149.7)),
    "L4": Model(23034, 72, 300, Peaks(0.47, 30.3, 30.3, None, 60, 121)),
    "L40S": Model(46068, 350, 864, Peaks(1.4, 91.6, 91.6, None, 183, 362)),
    "H100 80GB HBM3": Model(81559, 700, 3350, _HOPPER_SXM),
    "H100 PCIE": Model(81559, 350, 2000, Peaks(25.6, 51.2, 102.4, 51.2, 378, 756)),
    "H100 NVL": Model(95830, 400, 3938, _HOPPER_NVL),
    "H200": Model(143771, 700, 4800, _HOPPER_SXM),
    "H200 NVL": Model(143771, 600, 4800, _HOPPER_NVL),
    # The size in the first two names is the CPU's memory. The module's limit can be set from 450 to 1000 W.
    "GH200 480GB": Model(97871, 700, 4000, _HOPPER_SXM),
    "GH200 120GB": Model(97871, 700, 4000, _HOPPER_SXM),
    "GH200 144G HBM3E": Model(146831, 700, 4800, _HOPPER_SXM),
    "B200": Model(183359, 1000, 8000, Peaks(37, 80, None, 37, 1125, 2250)),
    "GB200": Model(189471, 1200, 8000, Peaks(40, 80, None, 40, 1250, 2500)),
    "B300": Model(275040, 1100, 8000, Peaks(1.25, 75, None, 1.25, 1125, 2250)),
    "GB300": Model(284208, 1400, 8000, Peaks(1.39, 83, None, 1.39, 1250, 2500)),
}

_CAPACITY_SLACK = 0.1  # reported capacities vary by a few percent with the driver and ECC
_DESKTOP_SIZES_MIB = (4096, 6144, 8192, 11264, 12288, 20480, 49152)
KNOWN_SIZES_MIB = tuple(sorted({*(model.hbm_mib for model in MODELS.values()), *_DESKTOP_SIZES_MIB}))


def find_model(name: str | None) -> Model | None:
    """Look up a whole model name, ignoring case, hyphens and the maker's prefix.

    >>> find_model("NVIDIA A100-SXM4-80GB").hbm_mib
    81920
    >>> find_model("NVIDIA H100") is None  # a product of its own, not short for another
    True
    """
    return MODELS.get(model_name(name))


def model_name(name: str | None) -> str:
    """Spell a GPU's name as the keys of `MODELS` are spelled."""
    words = re.split(r"[\s_-]+", (name or "").upper().strip())
    spelled = " ".join(word for word in words if word not in ("NVIDIA", "TESLA"))
    return re.sub(r"^B300 SXM6( [AP]C)?$", "B300", spelled)


def possible_models(name: str | None, hbm_mib: float | None) -> list[str]:
    """List the models that a GPU of this name and capacity could be. Either may be None, and the name may be Slurm's.

    >>> possible_models("a100", 40960)
    ['A100 SXM4 40GB', 'A100 PCIE 40GB']
    """
    if (spelled := model_name(name)) in MODELS:
        return [spelled]
    family = [known for known in MODELS if known.split()[0] in spelled.split()] or list(MODELS)
    return [known for known in family if not hbm_mib or abs(hbm_mib / MODELS[known].hbm_mib - 1) < _CAPACITY_SLACK]
