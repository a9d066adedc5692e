"""Which settings a call goes by."""

from typing import Any

from gputelemetry.core.settings import Settings, choose_settings
from gputelemetry.files.paths import PathLike
from gputelemetry.insight.findings import check_findings
from gputelemetry.store.history.method import kept_settings
from gputelemetry.store.manifest import is_store, load_manifest, root_of


def given_settings(method: str | Settings, site: PathLike | None) -> Settings | None:
    """None if the call gives none."""
    if isinstance(method, str) and method == "default" and site is None:
        return None
    check_findings(settings := choose_settings(method, site), site)
    return settings


def settings_for(source: Any, method: str | Settings, site: PathLike | None) -> Settings:
    """Those that are given; else those that the source keeps, if it is a store; else the defaults."""
    if settings := given_settings(method, site):
        return settings
    return kept_settings(load_manifest(root_of(source)).history) if is_store(source) else Settings()
