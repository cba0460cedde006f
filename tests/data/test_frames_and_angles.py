"""Reading and fitting frames, and horizons from angles."""

import cv2
import numpy as np
import pytest
from PIL import Image

import edgeyard
from edgeyard.data import frames, images
from edgeyard.data.horizon import Horizon
from edgeyard.data.options import DataOptions
from edgeyard.manifest import FrameSpec
from tests.support import scene

INTRINSICS = (80, 80, 48, 32)


def test_frames_as_cameras_and_editors_save_them(tmp_path):
    frame = scene(32, 48)[0]
    picture, rotated = Image.fromarray(frame), Image.Exif()
    rotated[0x0112] = 6
    picture.convert("RGBA").save(tmp_path / "alpha.png")
    picture.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=100)
    picture.rotate(90, expand=True).save(
        tmp_path / "rotated.jpg", exif=rotated, quality=100, subsampling=0
    )
    cv2.imwrite(str(tmp_path / "deep.png"), frame[..., ::-1].astype(np.uint16) * 257)
    for path in tmp_path.iterdir():
        assert np.abs(images.read_frame(path).astype(int) - frame).max() < 6, path.name
    picture.convert("L").save(tmp_path / "grey.png")
    assert images.read_frame(tmp_path / "grey.png").shape == (32, 48, 3)

    whole = (tmp_path / "rotated.jpg").read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) * 2 // 3])
    with pytest.raises(edgeyard.InputError, match="damaged or is not an image"):
        images.read_frame(tmp_path / "cut.jpg")


@pytest.mark.parametrize("seed", range(40))
def test_any_frame_fits_any_model(seed):
    random = np.random.RandomState(seed)
    size, shape = (tuple(random.randint(1, 90, 2).tolist()) for _ in range(2))
    fit = ["stretch", "letterbox", "crop"][seed % 3]
    spec = FrameSpec(
        size=size, fit=fit, interpolation=random.choice(["area", "linear", "pillow-bicubic"])
    )
    fitted = frames.fit(np.full((*shape, 3), 200, np.uint8), spec)
    assert fitted.shape == (*size, 3)
    assert set(np.unique(fitted)) <= ({0, 200} if fit == "letterbox" else {200})
    if fit != "crop":
        assert np.allclose(
            frames.to_frame(fitted[..., 0].astype(np.float32), shape, spec), np.full(shape, 200)
        )


def test_the_horizon_follows_roll_and_pitch():
    def first_row_below(roll, pitch):
        return (
            edgeyard.horizon_mask((400, 201), roll, pitch, (100, 100, 100, 199.5))
            .argmax(0)[[0, 100, 200]]
            .tolist()
        )

    assert first_row_below(0, 0) == [200, 200, 200]
    assert first_row_below(0, 45) == [300, 300, 300]
    assert first_row_below(45, 0) == [300, 200, 100]
    assert first_row_below(45, 45) == [0, 341, 241]  # 199.5 + 100·√2, and off the frame on the left


@pytest.mark.parametrize(
    "text",
    [
        "frame,roll,pitch\n007.jpg,5,-3\n",
        "\ufeffTrip log\r\n\r\nPitch ; File;Roll;\r\n-3; C:\\frames\\007.JPG;5;\r\n;;;\r\n",
        "frame;roll;pitch;fx\n7;5.000;-3.000;0.125\n",
        "Day 02.01.2027\nframe;roll;pitch\n7;5,0;-3\n",
        "frame\troll\tpitch\tspeed\n7\t5.0\t-3e0\t\n",
    ],
)
def test_angles_as_spreadsheets_save_them(tmp_path, text):
    (tmp_path / "angles.csv").write_text(text, encoding="utf-8")
    mask = Horizon().reader(tmp_path / "angles.csv", DataOptions(intrinsics=INTRINSICS), None)(
        "007", (64, 96)
    )
    assert np.array_equal(mask, edgeyard.horizon_mask((64, 96), 5, -3, INTRINSICS))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("frame;roll;pitch\n7;1,005;3.5\n", "line 2: roll is '1,005'"),
        ("frame;roll;pitch;fx\n7;1.005;3;4\n", "whose point may separate thousands"),
        ("frame,roll,pitch\n7,5,5,3,1\n", "more cells than the header"),
        ("frame,roll,pitch\n7,,3\n", "roll is ''"),
        ("frame,roll,pitch\n7,1,3\n007,2,3\n", "repeats a frame"),
        ("frame,roll,pitch\n8,1,3\n", "no row for frame '007'"),
        ("frame,roll\n7,1\n", "no header with frame, roll, pitch"),
    ],
)
def test_unclear_angles_are_refused(tmp_path, text, message):
    (tmp_path / "angles.csv").write_text(text)
    with pytest.raises(edgeyard.InputError, match=message):
        Horizon().reader(tmp_path / "angles.csv", DataOptions(intrinsics=INTRINSICS), None)(
            "007", (64, 96)
        )
