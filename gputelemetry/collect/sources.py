"""Choose what reads each GPU on this node."""

import os
import shutil
from contextlib import ExitStack
from functools import partial

import pynvml

from gputelemetry.collect.cards import Card, call_or_none, find_cards
from gputelemetry.collect.dcgm import open_dcgm
from gputelemetry.collect.gpm import open_gpm
from gputelemetry.collect.nvml import NvmlCounters, Query
from gputelemetry.collect.probe import Note, Probe
from gputelemetry.collect.request import Request
from gputelemetry.collect.selection import by_node_index, cards_of_job, is_first_to_record
from gputelemetry.collect.tegra import open_tegra
from gputelemetry.core.errors import TelemetryError


def open_probes(request: Request, node: str, note: Note, cleanup: ExitStack) -> list[Probe]:
    """A probe for each GPU to record. There are none only if other tasks record them all."""
    if shutil.which("tegrastats") and not _nvml_sees_utilization():
        return [open_tegra(request.interval, note, cleanup)]
    cards = by_node_index(*find_cards(note), os.environ)
    if not request.all_gpus:
        cards = cards_of_job(cards, os.environ, note)
    if request.once_per_step:
        cards = {index: card for index, card in cards.items() if is_first_to_record(index, request.path, node, cleanup)}
    if any(card.instances is not None for card in cards.values()):
        note("MIG is on. A row is a whole card: its power is counted once, and includes other jobs on that card.")

    profilers = _profilers(cards, request.interval, note, cleanup)
    probes = []
    for index, card in cards.items():
        source, profiler = profilers.get(index, ("nvml", None))
        counters = NvmlCounters(card, f"GPU {index} of {node}", profiler, note)
        facts = _facts(card) | {"source": source}
        probes.append(Probe(index, card.model, facts, counters.read, card.uuid, card.bus_id, card.minor))
    return probes


def _nvml_sees_utilization() -> bool:
    """Recent Jetsons have an NVML, but it answers next to nothing."""
    try:
        cards, _ = find_cards(lambda note: None)
    except TelemetryError:
        return False
    return any(call_or_none(pynvml.nvmlDeviceGetUtilizationRates, card.handle) for card in cards)


def _profilers(cards: dict[int, Card], interval: float, note: Note, cleanup: ExitStack) -> dict[int, tuple[str, Query]]:
    found = {index: ("nvml+gpm", read) for index, card in cards.items() if (read := open_gpm(card))}
    if not (others := {index: card.uuid or "" for index, card in cards.items() if index not in found}):
        return found
    feed = open_dcgm(list(others.values()), interval, note)
    if isinstance(feed, str):
        which = f"GPU {', '.join(map(str, others))}" if found else "these GPUs"
        note(
            f"there is no pipe or DRAM activity for {which}: GPM, which came with Hopper, is not available, and {feed}."
            " Those columns are empty, and the class needs them; all else is recorded."
        )
        return found
    cleanup.callback(feed.close)
    return found | {index: ("nvml+dcgm", partial(feed.latest, uuid)) for index, uuid in others.items()}


def _facts(card: Card) -> dict[str, object]:
    limit_mw = call_or_none(pynvml.nvmlDeviceGetEnforcedPowerLimit, card.handle)
    return {
        "power_limit_w": limit_mw and round(limit_mw / 1000),
        "mig_instances": None if card.instances is None else len(card.instances),
        "driver": call_or_none(pynvml.nvmlSystemGetDriverVersion),
    }
