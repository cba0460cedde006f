"""Matching the rows that a TopK or an NMS orders, since rounding makes near-ties change places."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.manifest import OutputRule

# Rows move only among near-ties, so a long list is matched in blocks.
_BLOCK = 2048
# With no score among the outputs, this share of the last rows is taken to tie with the cut-off.
_TIED_SHARE = 0.05
# A sigmoid in FP32 is exact to about this much of its range.
_SCORE_RESOLUTION = 1e-6
# Rounding changes a low score by several times as much as it does the layer before.
_SCORE_SENSITIVITY = 4


def match_rows(
    actual: Tensors, expected: Tensors, rules: Mapping[str, OutputRule]
) -> tuple[Tensors, Tensors]:
    """Both sets of outputs, with each actual row moved to the place of its expected one.

    Outputs that one operator orders move together. A row that ties with the cut-off may be
    replaced by any other, so its difference counts for no more than its lead over the cut-off.
    """
    groups = defaultdict(list)
    for name, wanted in expected.items():
        if (rule := rules.get(name)) and rule.ordered_by:
            lists, rows = math.prod(wanted.shape[: rule.row_axis]), wanted.shape[rule.row_axis]
            groups[rule.ordered_by, lists, rows].append(name)
    actual, expected = dict(actual), dict(expected)
    for (ordered_by, *_), names in groups.items():
        if all(_comparable(actual[n], expected[n], rules[n].row_axis) for n in names):
            _match_group(actual, expected, {n: rules[n] for n in names}, ordered_by != "TopK")
    return actual, expected


def _comparable(given: np.ndarray, wanted: np.ndarray, axis: int) -> bool:
    same = [x.shape[:axis] + x.shape[axis + 1 :] for x in (given, wanted)]
    return same[0] == same[1] and bool(np.isfinite(given).all() and np.isfinite(wanted).all())


def _match_group(actual: dict, expected: dict, rules: Mapping[str, OutputRule], nms: bool) -> None:
    count = max(x[n].shape[rule.row_axis] for x in (actual, expected) for n, rule in rules.items())
    for name, rule in rules.items():  # an NMS may keep a row more or fewer
        for outputs in (actual, expected):
            padding = [(0, 0)] * outputs[name].ndim
            padding[rule.row_axis] = (0, count - outputs[name].shape[rule.row_axis])
            outputs[name] = np.pad(outputs[name], padding)
    if not all(expected[name].size for name in rules):
        return

    def table(outputs: Tensors) -> np.ndarray:
        """(lists, rows, columns), with the outputs side by side."""
        return np.dstack([_as_lists(outputs[n], rule.row_axis) for n, rule in rules.items()])

    given, wanted = table(actual), table(expected)
    columns = [_columns(expected[name], rule) for name, rule in rules.items()]
    scales, bounds, whole = np.hstack(columns)
    for index in np.flatnonzero((given != wanted).any((1, 2))):
        given[index] = _matched(given[index], wanted[index], scales, bounds, whole > 0, nms)
    ends = np.cumsum([each.shape[1] for each in columns])
    for name, part in zip(rules, np.dsplit(given, ends[:-1]), strict=True):
        actual[name] = part.reshape(expected[name].shape)


def _as_lists(array: np.ndarray, axis: int) -> np.ndarray:
    return array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1).astype(np.float64)


def _columns(array: np.ndarray, rule: OutputRule) -> np.ndarray:
    """Each column's scale, its bound or else 0, and whether it holds whole numbers."""
    facts = np.zeros((3, *array.shape))
    for part in (part for part in rule.parts if not part.centred):
        for start, stop in part.channels or [(0, None)]:
            where = (*[slice(None)] * rule.axis, slice(start, stop))
            scale = max(part.scale, float(np.abs(array[where], dtype=np.float64).mean())) or 1
            whole = part.whole or array.dtype.kind != "f"
            for fact, value in zip(facts, (scale, part.bound or 0, whole), strict=True):
                fact[where] = value
    return np.array([_as_lists(fact, rule.row_axis)[0, 0] for fact in facts])


def _matched(
    given: np.ndarray,
    wanted: np.ndarray,
    scales: np.ndarray,
    bounds: np.ndarray,
    whole: np.ndarray,
    nms: bool,
) -> np.ndarray:
    """One list's actual rows in the expected order, with ties at the cut-off excused."""
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    given = given.copy()
    for start in range(0, len(given), _BLOCK):
        ours, theirs = given[start : start + _BLOCK], wanted[start : start + _BLOCK]
        costs = cdist(*(x[:, ~whole] / scales[~whole] for x in (theirs, ours)), "cityblock")
        for column in np.flatnonzero(whole):
            costs += theirs[:, column, None] != ours[:, column]
        # The root keeps a dropped row from displacing a chain of rows that do match.
        ours[:] = ours[linear_sum_assignment(np.sqrt(costs))[1]]
    present = [x.any(1) | (not nms) for x in (given, wanted)]  # an NMS pads with zeros
    score = _score_column(wanted[present[1]], bounds, whole)
    if score is None:
        count = int(present[1].sum())
        leads = 1.0 * (np.arange(len(wanted)) < count - math.ceil(_TIED_SHARE * count))
        leads[0] = 1
    else:
        scores, cutoff = (
            np.array([given[:, score], wanted[:, score]]),
            wanted[present[1], score][-1],
        )
        sizes = np.maximum(np.abs(scores), abs(cutoff) if bounds[score] else scales[score])
        gaps = (np.abs(scores - cutoff) - _SCORE_RESOLUTION * bounds[score]).clip(0)
        leads = (present * gaps / (_SCORE_SENSITIVITY * sizes + 1e-30)).max(0)
    differences = given - wanted
    largest = np.where(whole, differences != 0, np.abs(differences) / scales).max(1)
    # A lead of a tenth is beyond any rounding.
    shares = np.where(leads > 0.1, 1, np.minimum(1, leads / (largest + 1e-30)))[:, None]
    shares = np.where(whole, shares > 0.01, shares)
    if score is not None:
        shares[present[0] & present[1], score] = 1
    return wanted + shares * differences


def _score_column(rows: np.ndarray, bounds: np.ndarray, whole: np.ndarray) -> int | None:
    """The column that the rows are sorted by, if the outputs hold it."""
    if not len(rows):
        return None
    steps = np.diff(rows, axis=0)
    distinct = np.count_nonzero(steps, axis=0)
    ordered = ((steps <= 0).all(0) | (steps >= 0).all(0)) & ~whole & (bounds + distinct > 0)
    return max(
        np.flatnonzero(ordered).tolist(), key=lambda n: (bounds[n] > 0, distinct[n]), default=None
    )
