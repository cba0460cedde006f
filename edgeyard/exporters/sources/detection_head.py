"""Finding the layout of a detector's output. Where two readings fit, the user must choose."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edgeyard.errors import InputError, format_list
from edgeyard.exporters.sources import output_structure
from edgeyard.tasks.detection_head import HEADS

_END_TO_END = "end-to-end"
# How far rounding may take a score past 0 or 1.
_SLACK = 0.01
# No box in pixels is this small, and none in fractions of the frame much larger.
_LARGEST_FRACTION = 2
_NEARLY_ALL, _ENOUGH_BOXES = 0.9, 8


@dataclass(frozen=True)
class DetectorOutput:
    """All that is known of a detector's output."""

    name: str
    # What it gave on a generated frame of `size`, without the batch.
    sample: np.ndarray
    size: tuple[int, int]
    # The number of class names, or zero.
    named: int
    metadata: Mapping[str, str]
    # Its value in the captured graph, which is slow to get.
    value: Callable[[], ir.Value]

    def rows(self, head: str) -> np.ndarray:
        return self.sample if HEADS[head].in_rows else self.sample.T

    def error(self, problem: str) -> InputError:
        shape = "x".join(map(str, (1, *self.sample.shape)))
        return InputError(f"The detector's '{self.name}' is {shape}. {problem}")


def read_head(output: DetectorOutput, asked: str | None) -> tuple[str, int]:
    """The layout and the number of classes."""
    if asked is not None and asked not in HEADS:
        raise InputError(f"--head is one of {format_list(HEADS, 9)}, not '{asked}'.")
    if (task := output.metadata.get("task", "detect")) != "detect":
        raise output.error(f"Its metadata says that it is for '{task}'. Export it without --task.")
    fitting = [head for head in ([asked] if asked else HEADS) if _fits(output.rows(head), head)]
    if not fitting:
        forms = [asked] if asked else ["yolov8", "yolov5", _END_TO_END]
        raise output.error(
            f"For detection the model must give {' or '.join(HEADS[h].form for h in forms)}, with "
            "scores from 0 to 1. Change it, or pick another with --output."
        )
    boxes = [np.abs(output.rows(head)[:, :4]).max(initial=0) for head in fitting]
    if 0 < max(boxes) <= _LARGEST_FRACTION < min(output.size):
        raise output.error(
            "Its boxes are fractions of the frame. Multiply them by the input's width and height "
            "in the model."
        )
    head = asked or _choose(output, fitting)
    _require_box_form(output, head, asked is not None)
    return head, _count_classes(output, head)


def _fits(rows: np.ndarray, head: str) -> bool:
    scores = rows[:, 4:5] if head == _END_TO_END else rows[:, 4:]
    if not ((scores >= -_SLACK) & (scores <= 1 + _SLACK)).all():
        return False
    if head != _END_TO_END:
        return _classes_in(rows, head) > 0
    if rows.shape[1] != 6:
        return False
    ids = rows[rows[:, 4] > 0, 5]  # the rest is padding
    return bool((ids >= 0).all() and np.allclose(ids, ids.round(), rtol=0, atol=1e-3))


def _classes_in(rows: np.ndarray, head: str) -> int:
    return rows.shape[1] - 4 - HEADS[head].objectness


def _choose(output: DetectorOutput, fitting: list[str]) -> str:
    if _END_TO_END in fitting and _is_end_to_end(output, fitting):
        return _END_TO_END
    counts = {h: _classes_in(output.rows(h), h) for h in fitting if h != _END_TO_END}
    left = [head for head, count in counts.items() if output.named in (0, count)]
    left = [head for head in left if _is_borne_out(output, head)]
    # Rows of zeros, or a single box, could be corners as well.
    open_to_corners = _END_TO_END in fitting and _ordered_share(output.sample) > _NEARLY_ALL
    if len(left) == 1 and not open_to_corners:
        return left[0]
    meanings = {head: f"{count} classes" for head, count in counts.items()}
    readings = [
        f"--head {head} ({meanings.get(head, 'corners, score, class')})" for head in fitting
    ]
    if output.named and not left:
        lead = f"It does not plainly have {output.named} classes, as the names say. Check --classes"
    else:
        lead = (
            "More than one layout fits it. " + ("Check" if output.named else "Give") + " --classes"
        )
    raise output.error(f"{lead}, or choose {' or '.join(readings)}.")


def _is_end_to_end(output: DetectorOutput, fitting: list[str]) -> bool:
    return (
        not any(HEADS[head].in_rows for head in fitting if head != _END_TO_END)
        or output.metadata.get("end2end") == "True"
        or _are_surely_corners(output.sample)
        or output_structure.selects_rows(output.value())
    )


def _is_borne_out(output: DetectorOutput, head: str) -> bool:
    """Whether the evidence agrees with this layout on the fifth number being an objectness."""
    if head == "yolov5-columns":  # no exporter writes it, and one name too few looks the same
        return False
    rows = output.rows(head)
    if head == "yolov8":
        return bool(output.named) or not _looks_like_objectness(rows)
    widths, transposed = output_structure.joined_widths(output.value())
    joined = sum(width or 0 for width in widths) == rows.shape[1]
    apart = joined and widths[:-1] in ([4, 1], [2, 2, 1])
    # YOLOv8 joins its boxes and scores as columns, so rows of them have been transposed.
    from_columns = joined and transposed and not apart
    if head == "yolov5":
        return not from_columns and bool(output.named or apart or _looks_like_objectness(rows))
    if not output.named:
        return rows.shape[1] == 5
    return from_columns or not (apart or _looks_like_objectness(rows))


def _looks_like_objectness(rows: np.ndarray) -> bool:
    """It is always 1, or it is low on the background, where some class still scores high."""
    if rows.shape[1] < 6 or not len(rows):
        return False
    fifth, rest = rows[:, 4], rows[:, 5:]
    low = np.median(fifth) < 0.01 * np.median(rest.sum(1)) / rest.shape[1]
    return bool(fifth.min() > 1 - _SLACK or (low and np.median(rest.sum(1)) > 0.3))


def _distinct_boxes(rows: np.ndarray) -> np.ndarray:
    return np.unique(rows[rows[:, :4].any(1), :4], axis=0)


def _ordered_share(rows: np.ndarray) -> float:
    """Of the boxes whose second pair of numbers is no less than the first, as corners' is."""
    boxes = _distinct_boxes(rows)
    return float((boxes[:, 2:] >= boxes[:, :2]).all(1).mean()) if len(boxes) else 1


def _are_surely_corners(rows: np.ndarray) -> bool:
    """A box's right edge moves with its left edge, and its width does not with its centre."""
    boxes = _distinct_boxes(rows)
    if len(boxes) < _ENOUGH_BOXES or _ordered_share(rows) <= _NEARLY_ALL:
        return False
    observers = boxes[:, 2:] - boxes[:, :2]
    return bool((observers.var(0) < boxes[:, 2:].var(0)).all())


def _require_box_form(output: DetectorOutput, head: str, chosen: bool) -> None:
    rows = output.rows(head)
    if head == _END_TO_END:
        if _ordered_share(rows) < 0.5 and output.metadata.get("end2end") != "True":
            raise output.error(
                "Its boxes are not corners, which an end-to-end head's must be. Have the model "
                "give left, top, right and bottom."
            )
        return
    far = _distinct_boxes(rows)[:, 2:]
    inside = len(far) and (far <= output.size[::-1]).all(1).mean() > _NEARLY_ALL
    surely = _are_surely_corners(rows)
    if surely or (not chosen and inside and _ordered_share(rows) > _NEARLY_ALL):
        raise output.error(
            "Its boxes look like corners. Have the model give a centre and a size"
            + ("." if surely else f", or if it does, say --head {head}.")
        )


def _count_classes(output: DetectorOutput, head: str) -> int:
    rows = output.rows(head)
    if head != _END_TO_END:
        return _classes_in(rows, head)
    count = output_structure.class_count(output.value()) or output.named
    if not count:
        raise output.error("An end-to-end head does not show its classes. Give them to --classes.")
    if (highest := int(rows[rows[:, 4] > 0, 5].max(initial=0))) >= count:
        raise output.error(
            f"It gives class {highest}, so {count} names are too few. Check --classes."
        )
    return count
