"""NanoMVG, and the task around it."""

import csv
import subprocess
import sys

import numpy as np
import onnx
import pytest
import tokenizers
import torch
from PIL import Image

import edgeyard
from edgeyard.data.radar import radar_map, read_radar
from edgeyard.manifest import FrameSpec, TaskSpec
from edgeyard.tasks.grounding import Grounding
from tests.support import CPU_TARGETS, TARGETS, relative_error, scene, with_grounding_weights

SMALL = {
    "size": [64, 64],
    "text_layers": 1,
    "stage_widths": [8, 8, 16, 16],
    "fpn_widths": [8, 16, 16, 32],
}
WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "the",
    "red",
    "buoy",
    "on",
    "left",
    "boat",
    "[",
    "sep",
    "]",
]
SPEC = TaskSpec(
    kind="grounding", frame=FrameSpec(size=(64, 64), fit="letterbox"), radar=True, tokens=50
)
POINTS = np.array([[10, 20, 30, 1.5, 12], [100, 50, 80, -2, 7]])


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    tokenizers.BertWordPieceTokenizer({word: index for index, word in enumerate(WORDS)}).save(
        str(path)
    )
    return path


@pytest.fixture(scope="module")
def task(tokenizer):
    return Grounding(SPEC, lambda name: tokenizer)


def tensors(task, **inputs):
    return {name: torch.from_numpy(x) for name, x in task.source_inputs(inputs).items()}


@pytest.fixture(scope="module")
def model():
    return with_grounding_weights(edgeyard.create_model("nanomvg_s", **SMALL))


@pytest.fixture(scope="module")
def bundles(model, tokenizer, tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("nanomvg"), {}

    def for_target(target="onnxruntime"):
        if target not in made:
            made[target] = edgeyard.export(
                model, out=folder / target, target=target, tokenizer=tokenizer
            )
        return made[target]

    return for_target


@pytest.mark.parametrize("target", TARGETS)
def test_outputs_equal_the_training_forms(model, task, bundles, target):
    bundle = bundles(target)
    with edgeyard.load(bundle, emulate=target not in CPU_TARGETS) as runner:
        for prompt in ("the red buoy on the left", "boat"):
            inputs = {"image": scene(72, 128)[0], "radar": POINTS, "prompt": prompt}
            actual = runner.backend.infer(runner.preprocess(inputs))
            for name, y in model(**tensors(task, **inputs))._asdict().items():
                assert relative_error(actual[name], y.detach()) < 2 * bundle.manifest.tolerance
        answer = runner(**inputs)
    assert (answer["boxes"].shape, answer["mask"].shape) == ((len(answer["scores"]), 4), (72, 128))


def test_each_rep_block_and_sobel_branch_is_one_convolution_and_the_text_is_gone(bundles):
    nodes = onnx.load(bundles().path / "model.onnx").graph.node

    def within(module):
        return [
            node.op_type for node in nodes if node.name.startswith((f"{module}/", f"{module}."))
        ]

    for level in range(4):
        assert within(f"mask_head.rep.{level}") in (["Conv", "Relu"], ["Relu"])
        assert within(f"experts.{level}.edge") == ["Conv"]
        assert within(f"fusion.{level}").count("MatMul") == 1
    assert within("mask_head").count("Conv") == 4 + 3 + 1
    assert within("text_encoder") == []


def test_the_prompt_and_the_radar_count_and_the_padding_does_not(model, task):
    inputs = tensors(task, **task.example())
    base = model(**inputs).heatmap.detach()

    def change(**changed):
        return relative_error(model(**inputs | changed).heatmap.detach().numpy(), base)

    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    assert change(input_ids=torch.where(mask == 1, ids, 7)) == 0
    assert change(input_ids=ids[:, :20], attention_mask=mask[:, :20]) < 1e-4
    assert change(input_ids=ids.roll(1, 1) * mask) > 1e-3
    assert change(radar=0 * inputs["radar"]) > 1e-3


def test_position_encodings_follow_the_input_size(model, tmp_path):
    torch.save(model.state_dict(), tmp_path / "small.pth")
    larger = edgeyard.create_model(
        "nanomvg_s", tmp_path / "small.pth", **SMALL | {"size": [128, 96]}
    )
    expected = torch.nn.functional.interpolate(
        model.fusion[0].position.table, (32, 24), mode="bilinear"
    )
    assert torch.equal(larger.fusion[0].position.table, expected)
    larger.load_state_dict(model.state_dict())


def test_radar_can_be_left_out(tokenizer, tmp_path):
    options = SMALL | {"radar": False}
    bundle = edgeyard.export(
        "nanomvg_s", untrained=True, options=options, tokenizer=tokenizer, out=tmp_path / "b"
    )
    with edgeyard.load(bundle) as runner:
        assert set(runner(image=scene(30, 40)[0], prompt="boat")) == {"boxes", "scores", "mask"}


def test_the_large_model_has_swin_and_bert():
    model = edgeyard.create_model("nanomvg_b", size=[64, 64], text_layers=1)
    ids = torch.ones(2, 50, dtype=torch.long)
    assert (model.backbone.channels[-1], model.text_encoder.channels) == (1024, 768)
    assert model(torch.zeros(2, 3, 64, 64), ids, ids, torch.zeros(2, 3, 64, 64)).heatmap.shape == (
        2,
        1,
        16,
        16,
    )


def test_run_draws_boxes_without_pytorch_or_transformers(bundles, tmp_path):
    for folder in ("image", "radar"):
        (tmp_path / folder).mkdir()
    frame = scene(72, 128)[0]
    Image.fromarray(frame).save(tmp_path / "image/1.png")
    (tmp_path / "radar/1.csv").write_text(
        "range,doppler,rcs,u,v\n30,1.5,12,10,20\n80,-2,7,100,50\n"
    )
    hidden = "torch=None, transformers=None, onnx=None"
    script = f"import sys; sys.modules.update({hidden}); import edgeyard.__main__"
    arguments = [
        "run",
        bundles().path,
        tmp_path,
        "--prompt",
        "=the red buoy",
        "-o",
        tmp_path / "out",
    ]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)

    with edgeyard.load(bundles()) as runner:
        answer = runner(image=frame, radar=POINTS, prompt="=the red buoy")
    rows = list(csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines()))
    assert [float(row["left"]) for row in rows] == pytest.approx(answer["boxes"][:, 0], abs=0.06)
    assert {row["prompt"] for row in rows} == {"'=the red buoy"}
    assert np.array_equal(Image.open(tmp_path / "out/masks/1.png"), answer["mask"])
    assert Image.open(tmp_path / "out/overlays/1.jpg").size == (128, 72)


def test_boxes_and_masks_land_in_the_frames_pixels(task):
    # A 1280×640 frame fills rows 16 to 48 of the input, so a cell is 80 pixels from row 4 on.
    outputs = {name: np.zeros((1, 2, 16, 16), np.float32) for name in task.output_names}
    outputs["heatmap"] -= 9
    outputs["heatmap"][0, 0, [6, 6, 9, 0], [3, 4, 15, 8]] = [2, 1, 0, 5]
    outputs["offset"][0, :, 6, 3] = (0.5, 0.25)
    outputs["log_size"][0, :, 6, 3] = np.log([2, 1])
    outputs["log_size"][0, :, 9, 15] = np.log([4, 2])
    outputs["mask_logits"][0, 0] = 1
    outputs["mask_logits"][0, 1, 4:6, 8:] = 2

    answer = task.postprocess(outputs, {"image": np.zeros((640, 1280, 3), np.uint8)})

    np.testing.assert_allclose(
        answer["boxes"], [[200, 140, 360, 220], [1040, 320, 1280, 480]], atol=1e-3
    )
    np.testing.assert_allclose(answer["scores"], [0.8808, 0.5], atol=1e-4)
    rows, columns = np.nonzero(answer["mask"])
    assert (rows.max(), columns.min(), columns.max()) == (159, 640, 1279)


def test_prompts_are_never_cut_and_stay_text(task):
    def ids(prompt):
        return task.preprocess(task.example() | {"prompt": prompt})["input_ids"][0].tolist()

    assert ids("red " * 48) == [2, *[5] * 48, 3]
    assert ids("[SEP]")[:6] == [2, 10, 11, 12, 3, 0]
    for prompt, message in (
        ("red " * 49, "51 tokens"),
        ("x" * 10**6, "characters"),
        (" ", "a sentence"),
    ):
        with pytest.raises(edgeyard.InputError, match=message):
            ids(prompt)


def test_radar_is_placed_as_the_frame_is_whatever_its_order():
    points = np.array(
        [
            [25, 5, 40, 1, 9],
            [39, 19, 20, 2, 8],
            [1279.9, 639.9, 5, 3, 7],
            [1280, 0, 1, 1, 1],
            [3, -0.5, 1, 1, 1],
        ]
    )
    for order in (points, points[::-1]):
        planes = radar_map(order, (640, 1280), SPEC.frame)
        assert np.argwhere(planes[0]).tolist() == [[16, 1], [47, 63]]
        assert planes[:, 16, 1].tolist() == [20, 2, 8]
    assert not radar_map([], (640, 1280), SPEC.frame).any()

    over_the_frame = np.zeros((3, 640, 1280), np.float32)
    over_the_frame[:, 19, 39] = (20, 2, 8)
    for given in (over_the_frame, over_the_frame.transpose(1, 2, 0)):
        assert np.array_equal(
            radar_map(given, (640, 1280), SPEC.frame),
            radar_map(points[1:2], (640, 1280), SPEC.frame),
        )


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("timestamp,range,doppler,power,u,v,label\n9,30,1.5,12,10,20,\n9,80,-2,7,100,50,boat\n", 2),
        ("\ufeffU;V;Range;Doppler;RCS\r\n10;20;30;1.5;12\r\n\r\n", 1),
        ("u,v,range,doppler,rcs,power\n10,20,30,1.5,99,12\n", 1),
        ("id;u;v;range;doppler;power\n1;10;20;30,0;1,5;12\nTotal;10;20;30,0;1,5;12\n", 1),
        ("u,v,range,doppler,power\n", 0),
    ],
)
def test_radar_columns_are_read_by_name(tmp_path, text, count):
    (tmp_path / "1.csv").write_text(text, encoding="utf-8")
    assert np.array_equal(read_radar(tmp_path / "1.csv"), POINTS[:count])
