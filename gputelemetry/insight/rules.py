"""Every finding's rule."""

from gputelemetry.insight.advice import ADVICE
from gputelemetry.insight.faults import FAULTS, GAPS

RULES = (*ADVICE, *GAPS, *FAULTS)
BY_ID = {rule.id: rule for rule in RULES}
