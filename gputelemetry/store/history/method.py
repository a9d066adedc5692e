"""How a history was made: by which code, and with which settings."""

import hashlib
import json
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

from gputelemetry.core.settings import REPORT_SETTINGS, Settings
from gputelemetry.store.manifest import History

_MEASURING_PACKAGES = ("core", "samples", "jobs", "metrics", "engine")
_APPLIED_ON_READING = ("findings", "min_share_at_roof", "busy_nvlink_gb_s", "busy_pcie_gb_s", *REPORT_SETTINGS)


def version() -> str:
    """A digest of the code that measures. Unlike a number, nobody can forget to raise it."""
    return _digest_of_code()


@cache
def _digest_of_code() -> str:
    digest = hashlib.sha256()
    for package in _MEASURING_PACKAGES:
        for module in sorted(files(f"gputelemetry.{package}").iterdir(), key=lambda module: module.name):
            if module.name.endswith(".py"):
                digest.update(module.read_bytes())
    return digest.hexdigest()[:16]


def overrides(settings: Settings) -> dict[str, Any]:
    """What differs from the defaults, as it comes back from JSON. A later version's defaults then apply to the rest."""
    own, defaults = (json.loads(json.dumps(vars(each), default=dict)) for each in (settings, Settings()))
    return {name: value for name, value in own.items() if value != defaults[name]}


def kept_settings(history: History) -> Settings:
    known = {name: value for name, value in history.settings.items() if name in vars(Settings())}
    settings = Settings(**known)
    return replace(settings, roofline_pipes=tuple(settings.roofline_pipes))


def measures_alike(history: History, settings: Settings) -> bool:
    """Whether the settings differ from the history's in nothing that needs samples."""
    ours, theirs = (
        {name: value for name, value in each.items() if name not in _APPLIED_ON_READING}
        for each in (overrides(settings), overrides(kept_settings(history)))
    )
    return ours == theirs


def is_current(history: History, settings: Settings) -> bool:
    return history.version == version() and measures_alike(history, settings)
