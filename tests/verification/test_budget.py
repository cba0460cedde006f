"""What the budget sees, and what it must not mistake for a loss."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from PIL import Image

import edgeyard
from edgeyard import InputError, VerificationError
from edgeyard.data import frames
from edgeyard.data.options import DataOptions
from edgeyard.data.samples import Sample
from edgeyard.manifest import FrameSpec, TaskSpec
from edgeyard.tasks import frame_task
from edgeyard.verification.budget import Budget, excess
from edgeyard.verification.evaluator import Evaluator, NotFinite
from edgeyard.verification.splits import split
from tests.graphs import Graph

SIDE = 32
MARITIME = ("obstacle", "water", "sky")


def task_of(kind, classes, **more):
    names = tuple(map(str, range(classes))) if isinstance(classes, int) else classes
    frame = FrameSpec(size=(SIDE, SIDE))
    return frame_task(TaskSpec(kind=kind, frame=frame, classes=names, **more), Path)


@pytest.fixture
def evaluator(tmp_path):
    """Makes a function from a graph's outputs, one for each frame, to what they cost."""

    def make(task, exact, truths=None, excuse=None, **budget):
        image = np.zeros((SIDE, SIDE, 3), np.uint8)

        def read(truth=False):
            for n in range(len(exact)):
                yield Sample(str(n), {"image": image, "n": n}, truths[n] if truth else None)

        def model(outputs):
            return lambda x: {task.output_names[0]: np.float32(outputs[x["n"]])[None]}

        samples = SimpleNamespace(labelled=truths is not None, description="frames")
        part = SimpleNamespace(samples=samples, read=read)
        made = Evaluator(task, part, model(exact), Budget(**budget), tmp_path, excuse)
        return lambda outputs: made.evaluate(model(outputs))

    return make


def noisy(outputs, size, seed=1):
    return outputs + np.random.RandomState(seed).normal(0, size, outputs.shape)


def classifier(count, seed=0):
    """Logits that are the true odds, and labels drawn by them."""
    random = np.random.RandomState(seed)
    logits = random.normal(0, 7, (count, 10))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    return logits, [{"label": label} for label in labels]


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


SCALES = {
    "logits": lambda x: x,
    "tiny": lambda x: 1e-4 * x,
    "huge": lambda x: 1e4 * x,
    "softmax": lambda x: softmax(x / 2),
    "sigmoid": lambda x: 1 / (1 + np.exp(8 - x / 4)),
}


@pytest.mark.parametrize("scale", SCALES.values(), ids=SCALES)
def test_changed_answers_count_whatever_the_scale_of_the_scores(evaluator, scale):
    logits, task = classifier(100)[0], task_of("classification", 10)
    cost, bad = evaluator(task, scale(logits)), noisy(logits, 2)
    found = cost(scale(bad))
    assert found.changed == np.mean(bad.argmax(1) != logits.argmax(1)) > 0.1
    assert "of the answers changed (limit 5%)" in excess(found)
    assert excess(cost(scale(noisy(logits, 0.1)))) is None
    assert found.drops == pytest.approx(evaluator(task, logits)(bad).drops, rel=0.1)


def test_agreement_is_bounded_where_the_labels_show_no_drop(evaluator):
    logits, truths = classifier(100)
    wrong = logits.argmax(1) != [truth["label"] for truth in truths]
    shuffled = np.where(wrong[:, None], np.roll(logits, 1, 1), logits)
    found = evaluator(task_of("classification", 10), logits, truths)(shuffled)
    assert found.labelled["top-1"].drop <= 0 and "answers changed" in excess(found)


def test_the_forecast_from_a_small_sample_is_steadier_than_its_labels(evaluator):
    task, found = task_of("classification", 10), []
    for seed in range(12):
        logits, truths = classifier(100, seed)
        found.append(evaluator(task, logits, truths)(noisy(logits, 1, seed + 99)))
    logits, truths = classifier(100_000)
    labels = [truth["label"] for truth in truths]
    true = np.mean(logits.argmax(1) == labels) - np.mean(noisy(logits, 1).argmax(1) == labels)
    forecasts = np.array([each.drops["top-1"] for each in found])
    assert 0.5 * true < forecasts.mean() < 1.5 * true
    assert forecasts.std() < np.std([each.labelled["top-1"].drop for each in found]) / 3


def test_one_unlucky_label_refuses_nothing_and_many_overrule_the_forecast(evaluator):
    (logits, _), task = classifier(400), task_of("classification", 10)
    logits[:16] = 0
    logits[range(16), np.arange(16) % 9] = 0.01
    truths, tipped = [{"label": label} for label in logits.argmax(1)], logits.copy()
    tipped[:16, 9] = 0.02
    few = evaluator(task, logits[14:114], truths[14:114])(tipped[14:114])
    assert few.labelled["top-1"].drop == pytest.approx(0.02) and excess(few) is None
    assert "top-1 -4.00 points" in excess(evaluator(task, logits, truths)(tipped))


def test_the_interval_widens_with_fewer_frames_and_with_each_graph_tried(evaluator):
    logits, task = classifier(800)[0], task_of("classification", 10)

    def width(cost):
        found = cost(noisy(logits, 0.5))
        return np.ptp(found.intervals["top-1"]) / found.drops["top-1"]

    few = width(evaluator(task, logits[:50]))
    many = evaluator(task, logits)
    assert few > width(many) < width(many)


def test_too_few_frames_refuse_only_a_clear_loss(evaluator):
    logits = classifier(6)[0]
    logits[0] = np.eye(10)[0] * 0.01
    cost, tipped = evaluator(task_of("classification", 10), logits), logits.copy()
    tipped[0, 1] = 0.02
    assert excess(cost(tipped)) is None and excess(cost(-logits))


def test_an_output_that_is_not_finite_fails(evaluator):
    logits = classifier(60)[0]
    broken = logits.copy()
    broken[41, logits[41].argmax()] = np.nan  # which argmax would take for the best
    with pytest.raises(NotFinite, match="'logits' is not finite on 41"):
        evaluator(task_of("classification", 10), logits)(broken)


def scenes(count=30):
    """Logits of sky over water, with two obstacles."""
    logits = np.zeros((count, 3, SIDE, SIDE))
    logits[:, 1], logits[:, 2] = 4, np.linspace(10, -6, SIDE)[:, None]
    for n in range(count):
        logits[n, 0, 20:26, n % 8 :][:, :6] = logits[n, 0, 20:26, 20:28] = 8
    return logits, [{"mask": mask} for mask in logits.argmax(1).astype(np.uint8)]


def detections(count=40, rare=0):
    """Rows of a box and two scores. The first `rare` frames also hold one of the second class."""
    rows, random = np.zeros((count, 13, 6)), np.random.RandomState(0)
    rows[..., :2], rows[..., 2:4] = 4 + 8 * np.transpose(np.divmod(range(13), 4)), 6
    rows[:, :12, 4], rows[:rare, 12, 5] = random.uniform(0.6, 0.95, (count, 12)), 0.9
    truths = []
    for found in (frame[frame[:, 4:].any(1)] for frame in rows):
        corners = np.hstack([found[:, :2] - 3, found[:, :2] + 3])
        truths.append({"boxes": corners, "classes": found[:, 4:].argmax(1)})
    return rows, truths


def detector():
    return task_of("detection", ("boat", "buoy"), head="yolov8-rows")


def failed_labels():
    logits, truths = classifier(60)
    shifted = [{"label": (truth["label"] + 1) % 10} for truth in truths]
    yield task_of("classification", 10), logits, truths, shifted
    yield task_of("classification", 10), logits, truths, truths[1:] + truths[:1]
    logits, truths = scenes()
    swapped = [{"mask": np.uint8([1, 0, 2])[truth["mask"]]} for truth in truths]
    yield task_of("segmentation", MARITIME), logits, truths, swapped
    rows, truths = detections()
    yield detector(), rows, truths, [each | {"classes": 1 - each["classes"]} for each in truths]


@pytest.mark.parametrize("case", range(4), ids=["numbers", "rows", "masks", "boxes"])
def test_labels_that_fp32_fails_are_refused_unless_that_is_to_be_expected(evaluator, case):
    task, outputs, right, wrong = list(failed_labels())[case]
    assert evaluator(task, outputs, right)(outputs).against == "labels"
    with pytest.raises(InputError, match="FP32 itself fails the labels of frames"):
        evaluator(task, outputs, wrong)
    excused = evaluator(task, outputs, wrong, "the model is untrained")(outputs)
    assert excused.against == "FP32" and "untrained" in excused.labels_ignored


@pytest.mark.parametrize("labelled", [False, True])
def test_loose_boxes_fail_though_ap50_holds(evaluator, labelled):
    rows, truths = detections()
    cost = evaluator(detector(), rows, truths if labelled else None)
    found = cost(rows + np.eye(6)[0] * 0.2)
    assert found.drops["AP50"] < 0.01 and excess(found).startswith("AP50-95 -")
    assert excess(cost(rows + np.eye(6)[0] * 0.002)) is None


def test_scores_that_all_sink_under_the_threshold_are_changed_boxes(evaluator):
    rows = detections()[0]
    rows[:, :12, 4] -= 0.3
    cost, score = evaluator(detector(), rows), np.eye(6)[4] * (rows[..., 4:5] > 0)
    sunk = cost(rows - 0.09 * score)
    assert sunk.drops["AP50"] < 1e-6 and "of the boxes changed" in excess(sunk)
    assert cost(rows + noisy(0 * rows, 0.02) * score).changed < 0.01


@pytest.mark.parametrize(("instances", "caught"), [(1, False), (4, True)])
def test_a_rare_class_that_vanishes_is_named_once_it_has_a_few_instances(
    evaluator, instances, caught
):
    rows = detections(rare=instances)[0]
    boxes = evaluator(detector(), rows)(rows * [1, 1, 1, 1, 1, 0])
    logits = classifier(600)[0]
    logits[:, 9] = -99
    with_rare = logits.copy()
    with_rare[:instances, 9] = logits[:instances].max(1) + 2
    answers = evaluator(task_of("classification", 10), with_rare)(logits)
    planes = np.pad(scenes()[0], [(0, 0), (0, 1), (0, 0), (0, 0)])
    with_rare = planes.copy()
    with_rare[:instances, 3, 28:, :8] = 6
    masks = evaluator(task_of("segmentation", (*MARITIME, "swimmer")), with_rare)(planes)
    for found, name in ((boxes, "AP50 buoy"), (answers, "recall 9"), (masks, "IoU swimmer")):
        assert (name in (excess(found) or "")) == caught
    assert answers.intervals["top-1"][1] < 0.01 and answers.changed < 0.01


def test_a_small_faint_class_cannot_vanish_beside_sure_ones(evaluator):
    planes = 25 * np.pad(scenes()[0], [(0, 0), (0, 1), (0, 0), (0, 0)])
    faint = planes.copy()
    faint[:20, 3, 30:, :2] = 101
    found = evaluator(task_of("segmentation", (*MARITIME, "swimmer")), faint)(planes)
    assert found.drops["mIoU"] < 0.01 and excess(found).startswith("IoU swimmer")


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_masks_cost_the_same_whatever_the_scale_of_the_logits(evaluator, scale):
    logits, task = scenes()[0], task_of("segmentation", MARITIME)
    usual = evaluator(task, logits)(noisy(logits, 1.5))
    scaled = evaluator(task, scale * logits)(scale * noisy(logits, 1.5))
    assert scaled.drops == pytest.approx(usual.drops, rel=1e-3) and excess(scaled)
    assert scaled.objects == usual.objects == 60


def test_a_guarded_distance_may_fall_but_not_rise(evaluator):
    (logits, truths), task = scenes(), task_of("segmentation", MARITIME)
    speckled = logits.copy()
    speckled[:, 1, 0, 5] = 11  # one pixel of water, high in the sky
    guard = ("water edge (px)",)
    assert excess(evaluator(task, logits, truths)(speckled)) is None
    assert "water edge (px) +2." in excess(evaluator(task, logits, truths, guard=guard)(speckled))
    mended = evaluator(task, speckled, truths, guard=guard)(logits)
    assert mended.drops[guard[0]] < -2 and excess(mended) is None


def test_no_limit_is_dropped_beside_another():
    limits = Budget.parse("none", 0).limits("mIoU")
    assert limits == {"max_drop": None, "max_lost": 0}
    assert Budget.parse("none", None).limits("mIoU") == {"max_drop": None, "max_lost": None}
    assert Budget.parse(0.5, "0.5%").limits("mIoU") == {"max_drop": 0.005, "max_lost": 0.005}
    with pytest.raises(InputError, match="fraction or a percentage"):
        Budget.parse(None, 0.1)
    with pytest.raises(InputError, match="--guard"):
        Budget.parse("none", None, ["top-5"])


def photographs(folder, seeds, suffix="png", size=(96, 64)):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        patches = np.random.RandomState(seed).randint(0, 256, (4, 6, 3)).astype(np.uint8)
        frame = Image.fromarray(patches).resize((96, 64), Image.BICUBIC).resize(size, Image.BICUBIC)
        frame.save(folder / f"{folder.name}{seed}.{suffix}")
    return folder


def held_out(data, eval_data=None):
    part = split(data, eval_data, task_of("classification", 2), DataOptions(), hold_out=True)[1]
    return sorted(sample.name for sample in part.read())


@pytest.mark.parametrize("form", [{}, {"suffix": "jpg"}, {"size": (150, 100)}], ids=str)
def test_copies_of_calibration_frames_are_never_held_out(tmp_path, form):
    data = photographs(tmp_path / "d" / "images", range(20))
    copies = photographs(tmp_path / "e", range(15, 20), **form)
    for same in (data, copies):
        with pytest.raises(InputError, match="only frames that --data holds too"):
            held_out(data.parent, same)
    photographs(copies, [20, 21], **form)
    shutil.copy(first := next(copies.glob("e20.*")), first.with_stem("repeat"))
    assert held_out(data, copies) == ["e20", "e21"]


def test_a_fixed_cameras_frames_are_not_taken_for_copies(tmp_path):
    for number in range(20):
        frame = frames.generated((64, 96))
        frame[40:44, 4 * number :][:, :4] = 255
        (folder := tmp_path / "de"[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(frame).save(folder / f"{number}.png")
    assert len(held_out(tmp_path / "d", tmp_path / "e")) == 10


def colour_classifier(path, weights, last=None):
    g = Graph()
    means = g.Flatten(g.GlobalAveragePool(g.input(1, 3, 8, 8)))
    logits = g.Gemm(means, np.float32(weights), np.zeros(len(weights)), transB=1)
    onnx.save(g.model(getattr(g, last)(logits) if last else logits), path)
    return path


def test_export_shows_fp32s_score_and_refuses_shifted_labels(tmp_path, cli):
    model, data = colour_classifier(tmp_path / "m.onnx", np.eye(3)), tmp_path / "frames"
    data.mkdir()
    for number in range(120):
        frame = np.random.RandomState(number).randint(0, 99, (8, 8, 3)).astype(np.uint8)
        frame[..., number % 3] += 150
        Image.fromarray(frame).save(data / f"{number}.png")

    def export(shift, *more):
        rows = (f"{number}.png,{(number + shift) % 3}" for number in range(120))
        (data / "labels.csv").write_text("\n".join(["file,label", *rows]))
        options = ("--task", "classification", "--precision", "int8", "--data", data)
        return cli("export", model, "-o", tmp_path / "b", *options, *more)

    refused = export(1)
    assert refused.status == 2 and "fails the labels of frames (top-1 0.0 on 60" in refused.err
    unknown = export(0, "--guard", "top5")
    assert unknown.status == 2 and "Choose from 'top-1', 'top-5'" in unknown.err
    said = export(0, "--guard", "top-5").out
    assert "top-1 100.0 in FP32" in said and "0.0% of the answers changed" in said
    assert "top-5 +0.00 points" in said and edgeyard.Bundle.open(tmp_path / "b").manifest.id in said


def test_a_sigmoid_classifier_whose_answers_int8_changes_is_refused(tmp_path):
    weights = [[1, 1, 1], [1.0001, 0.9999, 1], [1, 1.0001, 0.9999]]
    model = colour_classifier(tmp_path / "m.onnx", weights, "Sigmoid")
    settings = {"task": "classification", "data": photographs(tmp_path / "d", range(110))}
    with pytest.raises(VerificationError, match="of the answers changed"):
        edgeyard.export(model, out=tmp_path / "b", precision="int8", **settings)


@pytest.mark.parametrize(("sigmoid", "scores"), [(False, (-0.3, 0.3)), (True, (0.3, 0.7))])
def test_one_score_gives_two_classes(sigmoid, scores):
    task = task_of("classification", 2, sigmoid=sigmoid)
    answers = [
        task.postprocess({"logits": np.float32([[score]])}, {})["logits"] for score in scores
    ]
    assert [answer.argmax() for answer in answers] == [0, 1]
