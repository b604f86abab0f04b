"""`edgefer run` on valid and corrupt files of each format."""

import json
import shutil
import struct
import subprocess
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest

from edgefer.datasets.astronaut import FACE_X, FACE_Y
from support.helpers import get_center, read_json_lines


@pytest.fixture
def ffmpeg(find_program):
    def run_ffmpeg(*arguments):
        subprocess.run([find_program("ffmpeg"), "-v", "error", *map(str, arguments)], check=True)

    return run_ffmpeg


@pytest.fixture
def analyze_input(edgefer):
    def run_and_read_rows(path):
        edgefer.assert_success("run", "--input", path, "--output", "out.jsonl", "--overwrite")
        return read_json_lines("out.jsonl")

    return run_and_read_rows


def test_every_video_frame_has_one_row(analyze_input, video_path):
    actual = analyze_input(video_path)
    assert [row["frame"] for row in actual] == list(range(30))
    assert [row["time_s"] for row in actual] == pytest.approx(np.arange(30) / 30, abs=1e-3)
    assert {(face["id"], face["label"]) for row in actual for face in row["faces"]} == {(1, "happy")}


FFMPEG_OPTIONS_BY_NAME = {
    "Ünï 视频: 100%.MP4": "-c copy",
    "odd.mkv": "-vf scale=641:481 -c:v ffv1",
    "ten-bit.mkv": "-pix_fmt yuv420p10le -c:v ffv1",
    "grey.mkv": "-pix_fmt gray -c:v ffv1",
    "mjpeg.avi": "-c:v mjpeg -q:v 3",
    "raw.h264": "-c copy",
    "broadcast.ts": "-c copy",
    "long-sound.mkv": "-f lavfi -i sine=d=3 -c:v copy -c:a flac",
    "long-sound.mp4": "-f lavfi -i sine=d=3 -c:v copy",
}


@pytest.mark.parametrize("name", FFMPEG_OPTIONS_BY_NAME)
def test_video_format_gives_the_same_faces_as_the_original(analyze_input, ffmpeg, video_path, name):
    ffmpeg("-i", video_path, *FFMPEG_OPTIONS_BY_NAME[name].split(), f"file:{name}")
    expected = analyze_input(video_path)
    actual = analyze_input(name)
    assert len(actual) == 30
    assert actual[0]["time_s"] == 0
    assert actual[-1]["faces"][0]["box"] == pytest.approx(expected[-1]["faces"][0]["box"], abs=8)


def test_mjpeg_gives_the_same_results_on_one_decoder_as_on_several(analyze_input, ffmpeg, video_path, monkeypatch):
    ffmpeg("-i", video_path, "-c:v", "mjpeg", "-q:v", "3", "plain.mov")
    ffmpeg("-i", "plain.mov", "-c", "copy", "-metadata:s:v", "rotate=90", "tagged.mov")
    actual = []
    for worker_count in (1, 3):
        monkeypatch.setattr("edgefer.capture.video.WORKER_COUNT", worker_count)
        actual.append(analyze_input("tagged.mov"))
    assert len(actual[0]) == 30
    assert actual[0] == actual[1]


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_rotation_tag_is_applied(analyze_input, ffmpeg, video_path, degrees):
    ffmpeg("-i", video_path, "-c", "copy", "-metadata:s:v", f"rotate={degrees}", "tagged.mp4")
    ffmpeg("-i", "tagged.mp4", "-preset", "ultrafast", "rotated.mp4")  # FFmpeg rotates the pixels as a player would.
    tagged, rotated, original = (
        analyze_input(path)[5]["faces"][0]["landmarks"] for path in ("tagged.mp4", "rotated.mp4", video_path)
    )
    np.testing.assert_allclose(tagged, rotated, atol=8)
    assert not np.allclose(tagged, original, atol=30)


def test_variable_frame_rate_timestamps_are_preserved_in_results_and_annotation(
    edgefer, analyze_input, ffmpeg, video_path
):
    ffmpeg("-i", video_path, "-vf", "select='lt(n,3)+eq(n,15)+eq(n,27)'", "-fps_mode", "vfr", "variable.mp4")
    edgefer.assert_success("run", "--input", "variable.mp4", "--annotate", "annotated.mp4")
    for path in ("variable.mp4", "annotated.mp4"):
        assert [row["time_s"] for row in analyze_input(path)] == pytest.approx([0, 1 / 30, 2 / 30, 0.5, 0.9], abs=1e-3)


@pytest.mark.parametrize("name", ["truncated.mp4", "truncated.mkv", "truncated.avi"])
def test_truncated_video_fails_and_keeps_earlier_results(edgefer, ffmpeg, video_path, name):
    ffmpeg("-i", video_path, "-c:v", "mjpeg", "-q:v", "3", "-movflags", "faststart", name)
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size // 2])
    message = edgefer.assert_error("run", "--input", name, "--output", "out.jsonl", "--report", "report.json")
    assert f"{name} is truncated or corrupt" in message
    report = json.loads(Path("report.json").read_text())
    assert report["ended"] == "failed"
    assert 10 < len(read_json_lines("out.jsonl")) == report["frames"] < 20


def save_with_exif_rotation(image, name):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate 90 degrees clockwise.
    image.transpose(PIL.Image.Transpose.ROTATE_90).save(name, exif=exif, quality=95)


IMAGE_WRITERS_BY_NAME = {
    "phöto 照片.JPG": lambda image, name: image.save(name, quality=95),
    "phone.jpg": save_with_exif_rotation,
    "print.jpg": lambda image, name: image.convert("CMYK").save(name),
    "grey.png": lambda image, name: image.convert("L").save(name),
    "alpha.png": lambda image, name: image.convert("RGBA").save(name),
    "palette.png": lambda image, name: image.convert("P").save(name),
    "deep-grey.png": lambda image, name: cv2.imwrite(name, np.asarray(image.convert("L")).astype(np.uint16) * 257),
    "deep-colour.tiff": lambda image, name: cv2.imwrite(name, np.asarray(image)[..., ::-1].astype(np.uint16) * 257),
    "web.webp": lambda image, name: image.save(name),
    "really-png.jpg": lambda image, name: image.save(name, "PNG"),
}


@pytest.mark.parametrize("name", IMAGE_WRITERS_BY_NAME)
def test_image_format_is_decoded_upright(analyze_input, portrait, name):
    IMAGE_WRITERS_BY_NAME[name](PIL.Image.fromarray(portrait[:401, :, ::-1].copy()), name)
    ((face,),) = (row["faces"] for row in analyze_input(name))
    assert face["label"] == "happy"
    assert get_center(face["box"]) == pytest.approx((FACE_X, FACE_Y), abs=10)


@pytest.fixture
def image_directory(portrait):
    Path("images/inner").mkdir(parents=True)
    cv2.imwrite("images/a.jpg", portrait)
    cv2.imwrite("images/inner/wall.PNG", portrait[400:, :100])
    for name in ("notes.txt", ".DS_Store", "._a.jpg", "Thumbs.db"):
        Path("images", name).write_bytes(b"\0not an image")
    return Path("images")


def test_directory_skips_hidden_and_non_image_files(analyze_input, image_directory):
    assert [(row["file"], len(row["faces"])) for row in analyze_input(image_directory)] == [
        ("a.jpg", 1),
        ("inner/wall.PNG", 0),
    ]


def test_corrupt_image_in_a_directory_is_reported_and_skipped(edgefer, image_directory):
    (image_directory / "corrupt.jpg").write_bytes((image_directory / "a.jpg").read_bytes()[:9000])
    result = edgefer("run", "--input", image_directory, "--output", "out.jsonl")
    assert result.returncode == 1
    assert "corrupt.jpg" in result.stderr
    assert [row["file"] for row in read_json_lines("out.jsonl")] == ["a.jpg", "inner/wall.PNG"]


@pytest.fixture
def three_processes(monkeypatch):
    monkeypatch.setattr("edgefer.pipeline.batch.MIN_MULTIPROCESS_IMAGES", 2)
    monkeypatch.setattr("edgefer.pipeline.batch.WORKER_COUNT", 3)


def test_worker_processes_give_the_same_results_as_one_process(edgefer, image_directory, portrait, request):
    for index in range(8):
        cv2.imwrite(f"images/{index}.jpg", portrait[5 * index :])
    (image_directory / "0b.jpg").write_bytes(b"")
    single_process = edgefer("run", "--input", image_directory, "--output", "expected.csv")
    request.getfixturevalue("three_processes")
    multiprocess = edgefer("run", "--input", image_directory, "--output", "actual.csv")
    assert (multiprocess.returncode, multiprocess.stderr) == (1, single_process.stderr)
    assert Path("actual.csv").read_text() == Path("expected.csv").read_text()
    assert Path("actual.csv").read_text().count("happy,") == 10


def encode_anamorphic_jpeg(image):
    """Return a JPEG of half the width of `image`, with a sample aspect ratio of 2:1."""
    content = bytearray(cv2.imencode(".jpg", cv2.resize(image, None, fx=0.5, fy=1))[1])
    content[13:18] = struct.pack(">BHH", 0, 2, 1)  # The JFIF header's density unit, x density and y density.
    return bytes(content)


def test_worker_processes_report_non_square_images_in_stored_pixels(edgefer, portrait, request):
    Path("images").mkdir()
    for name in ("a.jpg", "b.jpg"):
        Path("images", name).write_bytes(encode_anamorphic_jpeg(portrait))
    edgefer.assert_success("run", "--input", "images", "--output", "expected.jsonl")
    request.getfixturevalue("three_processes")
    edgefer.assert_success("run", "--input", "images", "--output", "actual.jsonl")
    actual = read_json_lines("actual.jsonl")
    assert actual == read_json_lines("expected.jsonl")
    assert get_center(actual[1]["faces"][0]["box"]) == pytest.approx((FACE_X / 2, FACE_Y), abs=10)


def test_worker_process_exit_is_reported(edgefer, image_directory, three_processes, monkeypatch):
    monkeypatch.setattr("edgefer.utils.processes.build_module_command", lambda _: ["false"])
    assert "worker process died" in edgefer.assert_error("run", "--input", image_directory, "--output", "out.jsonl")
    assert [row["file"] for row in read_json_lines("out.jsonl")] == ["a.jpg"]


def test_non_utf8_file_name_is_escaped(analyze_input, image_directory):
    shutil.copy(image_directory / "a.jpg", b"images/caf\xe9.jpg")
    assert "caf\\xe9.jpg" in [row["file"] for row in analyze_input(image_directory)]


@pytest.mark.parametrize("content", [None, b"", b"some notes\n" * 500])
@pytest.mark.parametrize("name", ["bad.mp4", "bad.mkv", "bad.jpg", "bad.png", "bad.txt"])
def test_missing_empty_or_corrupt_input_fails_without_creating_outputs(edgefer, name, content):
    if content is not None:
        Path(name).write_bytes(content)
    assert name in edgefer.assert_error("run", "--input", name, "--output", "out.jsonl", "--annotate", "out.mp4")
    assert not list(Path().glob("out.*"))


def test_audio_file_empty_directory_and_undersized_image_are_rejected(edgefer, ffmpeg):
    ffmpeg("-f", "lavfi", "-i", "sine=d=1", "sound.wav")
    assert "no video" in edgefer.assert_error("run", "--input", "sound.wav")
    Path("empty").mkdir()
    assert "no images" in edgefer.assert_error("run", "--input", "empty")
    PIL.Image.new("L", (1, 1)).save("dot.png")
    assert "dot.png" in edgefer.assert_error("run", "--input", "dot.png")
