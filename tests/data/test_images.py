"""Image files: their depth, their orientation, and their size."""

import struct
import tracemalloc
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from edgeyard import InputError
from edgeyard.data import frames, images
from edgeyard.data.options import DataOptions
from edgeyard.data.samples import Samples
from edgeyard.manifest import FrameSpec
from tests.data.folders import CLASSIFYING

RAMP = np.arange(256).reshape(16, 16)


def ramp(white):
    return np.round(RAMP * white / 255).astype(np.uint16 if white > 255 else np.uint8)


def greys(path, **options):
    return [
        inputs["image"][..., 0] for _, inputs in Samples(path, CLASSIFYING, DataOptions(**options))
    ]


def png_with_sbit(path, levels, bits):
    plain, chunk = cv2.imencode(".png", levels)[1].tobytes(), b"sBIT" + bytes([bits])
    framed = struct.pack(">I5sI", 1, chunk, zlib.crc32(chunk))
    path.write_bytes(plain[:33] + framed + plain[33:])
    return path


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_fewer_bits_in_a_16_bit_file_are_asked_for(tmp_path, bits, suffix):
    cv2.imwrite(str(tmp_path / f"a.{suffix}"), ramp(2**bits - 1))
    with pytest.raises(InputError, match=f"--bit-depth: {bits} perhaps"):
        greys(tmp_path)
    assert np.array_equal(greys(tmp_path, bit_depth=bits)[0], RAMP)
    with pytest.raises(InputError, match="white is 255"):
        greys(tmp_path, bit_depth=8)


def test_a_dark_frame_is_scaled_as_its_16_bit_neighbours_are(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), ramp(15 * 257))
    cv2.imwrite(str(tmp_path / "b.png"), ramp(65535))
    assert [frame.max() for frame in greys(tmp_path)] == [15, 255]


@pytest.mark.parametrize(
    ("levels", "brightest"),
    [
        (ramp(4095), 255),
        (ramp(4095) << 4, 255),
        (ramp(256) << 3 & 0xFFF0, 8),
        (np.uint16(np.round(ramp(240) * (65535 / 4095))), 15),
    ],
)
def test_a_pngs_significant_bits_whether_low_or_scaled_up(tmp_path, levels, brightest):
    assert greys(png_with_sbit(tmp_path / "a.png", levels, 12))[0].max() == brightest


@pytest.mark.parametrize("white", [15, 100, 255, 1023, 4095])
@pytest.mark.parametrize("as_text", [False, True])
def test_a_pgms_own_level_of_white(tmp_path, white, as_text):
    levels = ramp(white)
    header = f"P{2 if as_text else 5}\n# 12 bits\n16 16\n{white}\n".encode()
    words = "".join(f"{level} " for level in levels.ravel()).encode()
    (tmp_path / "a.pgm").write_bytes(header + (words if as_text else levels.byteswap().tobytes()))
    assert np.abs(greys(tmp_path)[0] - levels * (255 / white)).max() <= 1


def test_a_tiffs_own_level_of_white(tmp_path):
    Image.fromarray(ramp(4095)).save(tmp_path / "a.tif", tiffinfo={281: 4095})
    assert np.array_equal(greys(tmp_path)[0], RAMP)


@pytest.mark.parametrize("channels", [1, 3])
def test_float_frames_run_from_0_to_1_unless_a_depth_is_given(tmp_path, channels):
    levels, plain = np.dstack([np.float32(RAMP)] * channels), [cv2.IMWRITE_TIFF_COMPRESSION, 1]
    cv2.imwrite(str(tmp_path / "a.tif"), levels / 255, plain)
    assert np.array_equal(greys(tmp_path)[0], RAMP)
    cv2.imwrite(str(tmp_path / "a.tif"), levels, plain)
    assert np.array_equal(greys(tmp_path, bit_depth=8)[0], RAMP)
    for bad in (levels, levels * np.nan, -levels / 255):
        cv2.imwrite(str(tmp_path / "a.tif"), bad, plain)
        with pytest.raises(InputError, match="holds levels from"):
            greys(tmp_path)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_format_is_turned_upright(tmp_path, suffix, orientation):
    upright, exif = cv2.GaussianBlur(frames.generated((32, 48)), (0, 0), 2), Image.Exif()
    exif[0x0112] = orientation
    turned = np.rot90(upright, [0, 0, 2, 2, 1, 1, 3, 3][orientation - 1])
    stored = {2: turned[:, ::-1], 4: turned[:, ::-1], 5: turned[::-1], 7: turned[::-1]}
    path = tmp_path / f"a.{suffix}"
    options = {} if suffix == "tif" else {"quality": 100}
    Image.fromarray(stored.get(orientation, turned)).save(path, exif=exif, **options)
    assert np.abs(images.read_frame(path).astype(int) - upright).mean() < 3


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGBA", "png"), ("RGBA", "tif"), ("CMYK", "tif"), ("LA", "png")]
)
def test_alpha_and_ink_leave_the_colours_as_they_are(tmp_path, mode, suffix):
    picture = Image.fromarray(frames.generated((32, 48))).convert(mode)
    if "A" in mode:
        picture.putalpha(100)
    picture.save(tmp_path / f"a.{suffix}")
    assert np.array_equal(images.read_frame(tmp_path / f"a.{suffix}"), picture.convert("RGB"))


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg", "bmp", "ppm"])
def test_a_file_cut_short_is_refused(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(frames.generated((64, 96))).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match="damaged or is not an image"):
        images.read_frame(path)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_a_stack_of_frames_in_one_file_is_refused(tmp_path, suffix):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=[second])
    with pytest.raises(InputError, match="several frames"):
        greys(tmp_path)


@pytest.mark.parametrize("shape", [(1, 20_000), (20_000, 1)])
def test_cropping_a_thin_frame_takes_little_memory(shape):
    frame = np.zeros((*shape, 3), np.uint8)
    frame.reshape(-1, 3)[9_990:10_010] = 200
    tracemalloc.start()
    fitted = frames.fit(frame, FrameSpec(size=(224, 224), fit="crop", interpolation="linear"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7 and fitted.shape == (224, 224, 3) and (fitted == 200).all()


@pytest.mark.parametrize("seed", range(12))
def test_a_thin_frames_crop_shows_what_resizing_it_whole_would(monkeypatch, seed):
    random = np.random.RandomState(seed)
    short = random.randint(1, 60)
    shape = (short, short * random.randint(20, 40))[:: random.choice([1, -1])]
    frame = cv2.GaussianBlur(random.randint(0, 256, (*shape, 3), np.uint8), (0, 0), 2)
    method = ["linear", "area", "pillow-bicubic"][seed % 3]
    spec = FrameSpec(size=(32, 32), fit="crop", interpolation=method)
    fitted = frames.fit(frame, spec)
    monkeypatch.setattr(frames, "_MOST_CROPPED", np.inf)
    assert np.abs(fitted.astype(int) - frames.fit(frame, spec)).mean() < 2
