"""How the cards on which real runs were made respond to a power cap, and what to expect of any other."""

from typing import NamedTuple

from gputelemetry.metrics.power_cap import Response, Responses

# A program that waits for memory hardly feels a lower clock. Any other slows with the clock, and switching power goes
# with between the clock's square and its cube.
_LEAST_EXPONENT, _EXPONENT, _MOST_EXPONENT = 0.05, 0.25, 0.45
_KNEE_SPREAD = 0.08  # between programs on one card, since they start from different clocks


class Errors(NamedTuple):
    """The relative errors of a forecast's time ratio and energy ratio. The second is None if no energy was measured."""

    time: float
    energy: float | None


class CappedCard(NamedTuple):
    """A card on which the forecast was tested, with the fit and the errors that benchmarks/power_cap.py gives.

    Each program was left out of the fit that was judged on it.
    """

    family: str
    limit_w: int
    response: Response
    deepest_cap_w: int
    saves_down_to_w: int  # the deepest cap that still saved for the programs which it held back most
    mean: Errors
    worst: Errors

    @property
    def name(self) -> str:
        return f"{self.family} of {self.limit_w} W"

    @property
    def responses(self) -> Responses:
        fit = self.response
        low = fit._replace(exponent=_LEAST_EXPONENT, knee=fit.knee - _KNEE_SPREAD)
        return Responses(fit, low, fit._replace(exponent=_MOST_EXPONENT, knee=fit.knee + _KNEE_SPREAD))


TESTED = (
    CappedCard("A100", 250, Response(0.225, _EXPONENT, 0.525), 150, 150, Errors(0.026, 0.031), Errors(0.132, 0.131)),
    CappedCard("A100", 400, Response(0.14, _EXPONENT, 0.425), 100, 130, Errors(0.026, None), Errors(0.064, None)),
    CappedCard("H100", 700, Response(0.1, _EXPONENT, 0.575), 200, 200, Errors(0.049, 0.042), Errors(0.174, 0.152)),
    CappedCard(
        "RTX 4000 Ada", 130, Response(0.22, _EXPONENT, 0.725), 50, 80, Errors(0.067, 0.072), Errors(0.172, 0.174)
    ),
)
# These have a tested card's chip, with other memory. At its limit, they are taken to respond as it does.
SAME_CHIP = {"H200": "H100", "GH200": "H100"}


def _spanning(cards: tuple[CappedCard, ...]) -> Responses:
    """Give the mean of some cards' responses, and the extremes of their ranges."""
    ratios, lows, highs = (zip(*ends, strict=True) for ends in zip(*(card.responses for card in cards), strict=True))
    means = (sum(values) / len(values) for values in ratios)
    return Responses(Response(*means), Response(*map(min, lows)), Response(*map(max, highs)))


UNTESTED = _spanning(TESTED)
