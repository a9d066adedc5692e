"""Which settings a call goes by."""

from typing import Any

from gputelemetry.core.settings import Overrides, Settings
from gputelemetry.diagnosis.findings import check_findings
from gputelemetry.files.paths import PathLike
from gputelemetry.files.times import check_zone
from gputelemetry.store.state.manifest import is_store, load_manifest, root_of
from gputelemetry.store.state.method import kept_settings


def checked_overrides(method: str | Settings | None, site: PathLike | None) -> Overrides:
    alone = (overrides := Overrides.of(method, site)).over(Settings())
    check_findings(alone, site)
    check_zone(alone.tz)
    return overrides


def settings_for(source: Any, method: str | Settings | None, site: PathLike | None) -> Settings:
    """Lay the settings that a call gives over those that its source keeps, if it is a store, or over the defaults."""
    kept = kept_settings(load_manifest(root_of(source)).history) if is_store(source) else Settings()
    return checked_overrides(method, site).over(kept)
