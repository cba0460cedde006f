"""Videos: every frame is read as a player shows it, or the file is refused."""

import os
from pathlib import Path

import av
import numpy as np
import pytest

from edgeyard import InputError
from edgeyard.data.options import DataOptions
from edgeyard.data.samples import Samples
from edgeyard.data.video import Video
from edgeyard.manifest import FrameSpec, TaskSpec
from edgeyard.tasks import frame_task
from tests import videos
from tests.videos import picture

TASK = frame_task(
    TaskSpec(kind="classification", frame=FrameSpec(size=(8, 8)), classes=("a", "b")), Path
)
KINDS = {
    "raw.h264": {},
    "raw.h265": {"codec": "libx265"},
    "live.mkv": {"muxing": {"live": "1"}},
    "plain.mkv": {},
    "stream.ts": {},
    "index-first.mp4": {"muxing": {"movflags": "faststart"}},
    "fragments.mp4": {"muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "webcam.avi": {"codec": "mjpeg", "pixels": "yuvj420p"},
}


def read(path, **options):
    return [inputs["image"] for _, inputs in Samples(path, TASK, DataOptions(**options))]


def error(frame, expected):
    return np.abs(frame.astype(int) - expected).mean()


def remux(source, target, keep=slice(None), shift=0):
    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in [packet for packet in old.demux() if packet.size][keep]:
            ticks = int(shift / 10 / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts - ticks, packet.dts - ticks, stream
            new.mux(packet)
    return target


@pytest.mark.parametrize("name", KINDS)
def test_every_frame_is_counted_and_read_in_order(tmp_path, name):
    path = videos.write(tmp_path / name, **KINDS[name])
    samples = Samples(path, TASK)
    nearest = [np.argmin([error(frame, picture(n)) for n in range(30)]) for frame in read(path)]
    assert (samples.count, nearest) == (30, list(range(30)))
    assert [sample.name for sample in samples.read([29, 3])] == ["000003", "000029"]


@pytest.mark.parametrize("name", ["raw.h264", "raw.h265"])
@pytest.mark.parametrize("count", [1, 2, 7, 11, 19])
def test_a_bare_stream_may_end_on_any_frame(tmp_path, name, count):
    assert len(read(videos.write(tmp_path / name, count=count, **KINDS[name]))) == count


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("harm", ["cut", "zeroed"])
def test_a_video_damaged_half_way_is_refused(tmp_path, name, harm):
    path = videos.write(tmp_path / name, **KINDS[name])
    with av.open(str(path)) as container:
        packet = max(list(container.demux())[8:], key=lambda packet: packet.size)
    whole, middle = path.read_bytes(), packet.pos + packet.size // 2
    rest = b"" if harm == "cut" else bytes(100) + whole[middle + 100 :]
    path.write_bytes(whole[:middle] + rest)
    for _ in range(2):  # FFmpeg's log leaves out a message that it has just given
        with pytest.raises(InputError, match="damaged, cut short"):
            read(path)


@pytest.mark.parametrize("name", ["plain.mkv", "index-first.mp4", "webcam.avi"])
def test_a_file_cut_between_two_frames_is_refused(tmp_path, name):
    path = videos.write(tmp_path / name, **KINDS[name])
    with av.open(str(path)) as container:
        packet = list(container.demux())[19]
    path.write_bytes(path.read_bytes()[: packet.pos + packet.size])
    with pytest.raises(InputError, match="cut short"):
        Video(path)


def test_counting_decodes_only_the_first_frames(tmp_path, monkeypatch):
    path, decoded, decode = videos.write(tmp_path / "raw.h264"), [], Video._decode
    monkeypatch.setattr(Video, "_decode", lambda *a: (decoded.append(f) or f for f in decode(*a)))
    assert Video(path).count == 30 and len(decoded) < 10


def test_a_trimmed_video_has_the_frames_that_it_shows(tmp_path):
    trimmed = remux(videos.write(tmp_path / "whole.mp4"), tmp_path / "trimmed.mp4", shift=13)
    assert Video(trimmed).count == len(read(trimmed)) == 17


def test_a_recording_that_joins_a_stream_starts_at_its_first_key_frame(tmp_path, caplog):
    whole = videos.write(tmp_path / "whole.ts", bf="0", sc_threshold="0")
    assert len(read(remux(whole, tmp_path / "joined.ts", slice(4, None)))) == 20
    assert "starts with 6 frames" in caplog.text


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_are_turned_as_the_file_asks(tmp_path, degrees, mirrored):
    def turn(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    frames = read(videos.write(tmp_path / "phone.mp4", count=2, adjust=turn, crf="5"))
    assert error(frames[1], np.rot90(picture(1), degrees // 90)[:, :: -1 if mirrored else 1]) < 3


@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("matrix", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114)])
def test_colours_follow_the_files_range_and_matrix(tmp_path, bits, full_range, matrix, red, blue):
    colour = np.array([220, 40, 90])
    luma = colour @ [red, 1 - red - blue, blue]
    yuv = np.array([luma, (colour[2] - luma) / (2 - 2 * blue), (colour[0] - luma) / (2 - 2 * red)])
    yuv = yuv + (0, 128, 128) if full_range else yuv * (219, 224, 224) / 255 + (16, 128, 128)  # noqa: RUF005
    frame = av.VideoFrame(64, 64, "yuv420p" if bits == 8 else "yuv420p10le")
    for plane, level in zip(frame.planes, np.round(yuv * 2 ** (bits - 8)), strict=True):
        np.frombuffer(plane, np.uint8 if bits == 8 else np.uint16)[:] = level
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("libx264", 10, options={"qp": "0"})
        stream.width, stream.height, stream.pix_fmt = 64, 64, frame.format.name
        for tagged in (frame, stream.codec_context):
            tagged.colorspace, tagged.color_range = matrix, 1 + full_range
        container.mux([*stream.encode(frame), *stream.encode()])
    assert np.abs(read(tmp_path / "a.mkv")[0] - colour).max() <= 3


def test_a_16_bit_video_of_12_bit_levels_needs_its_depth(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 10)
        stream.width, stream.height, stream.pix_fmt = 16, 16, "gray16le"
        frame = av.VideoFrame.from_ndarray(np.full((16, 16), 4095, np.uint16), "gray16le")
        container.mux([*stream.encode(frame), *stream.encode()])
    with pytest.raises(InputError, match="--bit-depth: 12"):
        read(tmp_path / "a.mkv")
    assert read(tmp_path / "a.mkv", bit_depth=12)[0].min() == 255


@pytest.mark.parametrize("name", [b"caf\xe9.mp4", b"12:30.mp4", b"concat:a.mp4", b"%03d.mp4"])
def test_any_file_name_is_only_a_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    path = videos.write(tmp_path / "b.mp4", count=3).rename(Path(os.fsdecode(name)))
    assert len(read(path)) == 3
    assert Samples(path, TASK).description.encode().endswith(b".mp4")


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nother.ts\n#EXT-X-ENDLIST\n",
        "",
    ],
)
def test_a_playlist_or_an_empty_file_is_not_a_video(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    videos.write(tmp_path / "other.ts", count=3)
    (tmp_path / "list.mp4").write_text(text)
    with pytest.raises(InputError, match="not a video"):
        read(tmp_path / "list.mp4")


def test_hdr_is_mapped_to_ordinary_tones(tmp_path):
    def as_pq(stream):
        stream.codec_context.color_trc, stream.codec_context.color_primaries = 16, 9

    plain = videos.write(tmp_path / "plain.mp4", count=1, pixels="yuv420p10le")
    hdr = videos.write(tmp_path / "hdr.mp4", count=1, pixels="yuv420p10le", adjust=as_pq)
    assert read(hdr)[0].std() > 1.2 * read(plain)[0].std()  # unmapped, it looks washed out
