"""A whole task in one module, as another package would write it: a distance for each frame."""

from edgeyard.data.labels import Labels
from edgeyard.data.tables import read_table
from edgeyard.tasks.base import FrameTask
from edgeyard.tasks.metrics.base import Scorer, total

ERROR = "mean error (m)"


class RangeLabels(Labels):
    def reader(self, path, frames, masks):
        if not (table := path / "ranges.csv").is_file():
            return None
        metres = {row.cells["file"]: row.number("metres") for row in read_table(table, ["file"])}
        return lambda name, shape: {"metres": metres[name]}


class RangeScorer(Scorer):
    headline, guarded, names, fewest_frames = ERROR, (ERROR,), (ERROR,), 8

    def __init__(self):
        super().__init__()
        self._errors = []

    def _add(self, answer, truth):
        self._errors.append(abs(answer["metres"] - truth["metres"]))

    def scores(self, weights=None):
        return {ERROR: float(total(self._errors, weights)) / self.frames}


class Range(FrameTask):
    output_names = ("metres",)
    output_form, output_rank = "a distance of 1x1", 2
    frame_defaults = {"mean": (0, 0, 0), "std": (1, 1, 1)}  # noqa: RUF012
    label_type = RangeLabels

    def postprocess(self, outputs, inputs):
        return {"metres": outputs["metres"][0, 0]}

    def save(self, folder, name, inputs, answer):
        folder.add_rows(("frame", "metres"), [(name, round(float(answer["metres"]), 1))])

    def scorer(self, danger_zone=None):
        return RangeScorer()
