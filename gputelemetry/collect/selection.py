"""Find which cards are the job's, and which numbers the rest of the node knows them by."""

import errno
import hashlib
import os
import re
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from gputelemetry.collect.cards import Card, Instance
from gputelemetry.collect.probe import Note
from gputelemetry.core.errors import TelemetryError, quoted

# This folder lists all of the node's GPUs, even inside a cgroup or a container.
_DRIVERS_DEVICES = Path("/sys/bus/pci/drivers/nvidia")
_BUS_ID = re.compile(r"([0-9a-f]+):([0-9a-f]{2}):([0-9a-f]{2})\.[0-7]", re.I)
# Before driver 470, an instance was MIG-<its card's UUID>/<GPU instance>/<compute instance>.
_OLD_MIG_ID = re.compile(r"mig-(gpu-[^/]+)/(\d+)")

Environment = Mapping[str, str]


def by_node_index(
    cards: list[Card], count: int, environment: Environment, devices: Path = _DRIVERS_DEVICES
) -> dict[int, Card]:
    """Number cards as NVML does outside any cgroup. Inside one, every job has a GPU 0."""
    on_node = sorted(address for device in devices.glob("*:*") if (address := _address(device.name)))
    ours = [_address(card.bus_id or "") for card in cards]
    minors = [card.minor for card in cards if card.minor is not None]
    slurms = _slurm_indices(environment)
    if set(ours) <= set(on_node):
        indices = [on_node.index(address) for address in ours]
    elif len(slurms) == count and all(card.instances is None for card in cards):  # under MIG, Slurm numbers instances
        indices = [slurms[card.index] for card in cards]
    elif len(set(minors)) == len(cards) and max(minors) >= count:  # so some are hidden; device files never collide
        indices = minors
    else:
        indices = [card.index for card in cards]
    return dict(zip(indices, cards, strict=True))


def cards_of_job(cards: dict[int, Card], environment: Environment, note: Note) -> dict[int, Card]:
    """Give the cards that CUDA would show the job, each with only the MIG instances that are the job's."""
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        granted = _slurm_indices(environment)
        return {index: cards[index] for index in granted} if granted and set(granted) <= set(cards) else cards
    entries = [entry.strip() for entry in listed.split(",")]
    if set(entries) == set(map(str, cards)):  # all that the cgroup has, under their node-wide numbers
        return cards
    chosen: dict[int, list[str]] = {}
    for entry in entries:
        if (index := _card_named_by(entry, cards)) is None:
            if chosen and entry:
                note(f"{quoted(entry)} in CUDA_VISIBLE_DEVICES is no GPU here, so as in CUDA the list ends there.")
            break
        chosen.setdefault(index, []).append(entry)
    if not chosen:
        cause = f"CUDA_VISIBLE_DEVICES is {quoted(listed)}, which names none of the {len(cards)} GPU(s) here."
        raise TelemetryError(cause, "Correct or unset it, or record every GPU with --all-gpus.")
    is_order_open = len({card.model for card in cards.values()}) > 1 and len(chosen) < len(cards)
    if is_order_open and entries[0].isdecimal() and environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        note("the GPUs differ, so CUDA may number them in another order than ours. Set CUDA_DEVICE_ORDER=PCI_BUS_ID.")
    return {index: _with_instances(cards[index], chosen[index]) for index in sorted(chosen)}


def is_first_to_record(index: int, folder: str, node: str, cleanup: ExitStack) -> bool:
    """Tell whether we are the first task of our Slurm step to record this GPU into this folder.

    The first takes a name in Linux's abstract socket namespace, on which nothing listens. Unlike a lock file, it needs
    nothing of a shared file system, and goes when the process does.
    """
    step = [os.environ.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_LOCALID")]
    if None in step:
        return True
    name = hashlib.sha256(ascii((*step[:2], os.path.realpath(folder), node, index)).encode()).hexdigest()
    try:
        cleanup.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0gputelemetry-{name}")
    except OSError as error:
        return error.errno != errno.EADDRINUSE
    return True


def _card_named_by(entry: str, cards: dict[int, Card]) -> int | None:
    if entry.isdecimal():
        return list(cards)[int(entry)] if int(entry) < len(cards) else None
    prefix = old[1] if (old := _OLD_MIG_ID.match(entry.lower())) else entry.lower()
    matches = [
        index for index, card in cards.items() if any(uuid and uuid.lower().startswith(prefix) for uuid in _uuids(card))
    ]
    return matches[0] if len(matches) == 1 and len(prefix) > len("gpu-") else None


def _with_instances(card: Card, entries: list[str]) -> Card:
    """Keep only the card's MIG instances that the entries name; or all, if the entries name only the card."""
    named = tuple(
        each for each in card.instances or () if any(_names_instance(entry.lower(), each) for entry in entries)
    )
    return replace(card, instances=named) if named else card


def _names_instance(entry: str, instance: Instance) -> bool:
    if old := _OLD_MIG_ID.match(entry):
        return int(old[2]) == instance.gpu_instance
    return (instance.uuid or "").lower().startswith(entry)


def _uuids(card: Card) -> list[str | None]:
    return [card.uuid, *(instance.uuid for instance in card.instances or ())]


def _slurm_indices(environment: Environment) -> list[int]:
    listed = environment.get("SLURM_STEP_GPUS") or environment.get("SLURM_JOB_GPUS") or ""
    return sorted(set(map(int, listed.split(",")))) if re.fullmatch(r"\d+(,\d+)*", listed) else []


def _address(bus_id: str) -> tuple[int, ...]:
    """Parse a bus id, which NVML and Linux spell with different widths and case. Other text gives an empty tuple."""
    return tuple(int(part, 16) for part in found.groups()) if (found := _BUS_ID.fullmatch(bus_id)) else ()
