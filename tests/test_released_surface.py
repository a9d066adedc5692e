"""A program written against a release keeps working."""

import json

import pytest
from helpers import PROJECT
from surface import surface


@pytest.mark.parametrize("release", sorted((PROJECT / "tests/releases").glob("*.json")), ids=lambda path: path.stem)
def test_all_that_was_released_is_still_there(release):
    released, today = json.loads(release.read_text()), surface()
    # An option that had to be given may now be left out.
    today |= {
        name: was
        for name, was in released.items()
        if was == "one, required" and name.split()[-1][0] == "-" and today.get(name) == "one, default None"
    }
    assert {name: today.get(name) for name in released} == released
