"""A wheel has no docs, so `help(gt.Settings)` must stand alone."""

import re

import gputelemetry as gt


def test_help_describes_every_setting():
    assert re.findall(r"^ +(\w+): ", gt.Settings.__doc__, re.M) == list(vars(gt.Settings()))
