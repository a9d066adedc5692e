"""A program written against a release keeps working."""

import json

import pytest
from helpers import PROJECT
from surface import surface


@pytest.mark.parametrize("release", sorted((PROJECT / "tests/releases").glob("*.json")), ids=lambda path: path.stem)
def test_all_that_was_released_is_still_there(release):
    released, today = json.loads(release.read_text()), surface()
    assert {name: today.get(name) for name in released} == released
