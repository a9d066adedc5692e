"""A program written against a release keeps working."""

import json

from helpers import PROJECT
from surface import surface


def test_all_that_was_released_is_still_there():
    today = surface()
    for release in sorted((PROJECT / "tests/releases").glob("*.json")):
        released = json.loads(release.read_text())
        # An option that had to be given may now be left out.
        relaxed = {
            name: was
            for name, was in released.items()
            if was == "one, required" and name.split()[-1][0] == "-" and today.get(name) == "one, default None"
        }
        relaxed |= {name: was for name, was in released.items() if name.endswith(("(method)", "--method"))}
        assert {name: today.get(name) for name in released} | relaxed == released, release.stem
