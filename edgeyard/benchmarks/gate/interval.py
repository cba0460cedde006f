"""A confidence interval on the median ratio that may be looked at after every round.

A round is as likely to fall below the true median as above it, whatever the noise, since the order
within it is random. So betting on one side of that median is a fair game, and by Ville's inequality
the stake ever grows 40-fold with a chance of at most 1 in 40. A value is ruled out once a bet
against it has grown that much. The bets are a beta mixture, as in the confidence sequences for
quantiles of Howard and Ramdas (2022).
"""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

from scipy.special import betaln

CONFIDENCE = 0.95
# Most of the stake is on all rounds agreeing, so that a clear case ends soon.
_BETS = (2, 0.25)

Decision = Literal["pass", "regression", "inconclusive"]


def _rules_out(rounds: int, against: int) -> bool:
    """Whether a value is ruled out, if only `against` of the rounds lie beyond it."""
    a, b = _BETS
    growth = rounds * math.log(2) + betaln(a + rounds - against, b + against) - betaln(a, b)
    return growth >= math.log(2 / (1 - CONFIDENCE))


FEWEST_ROUNDS = next(rounds for rounds in itertools.count(1) if _rules_out(rounds, 0))


def interval(ratios: Sequence[float]) -> tuple[float, float] | None:
    """The interval on the median. None while there are too few rounds to rule anything out."""
    ordered = sorted(ratios)
    kept = next(against for against in itertools.count() if not _rules_out(len(ordered), against))
    return (ordered[kept - 1], ordered[-kept]) if kept else None


def outcome(ratios: Sequence[float], margin: float) -> Decision:
    """Whether the whole interval is within the margin, beyond it, or neither."""
    low, high = interval(ratios) or (0, math.inf)
    return "regression" if low > 1 + margin else "pass" if high <= 1 + margin else "inconclusive"
