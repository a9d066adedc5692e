"""A run's working time goes by the same activity as every other figure."""

from helpers import gpu

import gputelemetry as gt
from gputelemetry.whatif.working_time import working_s_of_samples


def test_a_dead_gr_active_does_not_hide_the_working_time():
    job = gt.classify(gpu(gr_active=0.0, sm_active=[0.0] * 10 + [0.6] * 20 + [0.0] * 5))
    assert working_s_of_samples(job.samples) == 200
