"""Inputs that could lose frames or faces silently: non-square pixels, pipes, and images with several pages."""

import io
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import PIL.Image
import pytest

from edgefer.capture.factory import open_file_source
from edgefer.pipeline.sinks.drawing import convert_to_bgr
from support.helpers import EDGEFER, get_center, read_json_lines, render_scene

FACE_POSITIONS = [(100, 120), (160, 120), (220, 120)]


def run_ffmpeg(find_program, *arguments):
    subprocess.run([find_program("ffmpeg"), "-v", "error", *map(str, arguments)], check=True)


def analyze_input(edgefer, path, *flags):
    edgefer.assert_success("run", "--input", path, "--output", "out.jsonl", "--overwrite", *flags)
    return read_json_lines("out.jsonl")


def get_face_centers(result_rows):
    return [get_center(face["box"]) for row in result_rows for face in row["faces"]]


@pytest.fixture(scope="module")
def pages(portrait):
    scenes = [render_scene(portrait, (x, y, 90, 0), size=(320, 240)) for x, y in FACE_POSITIONS]
    return [PIL.Image.fromarray(scene[..., ::-1].copy()) for scene in scenes]


def save_pages(pages, path, **options):
    first, *others = (page.copy() for page in pages)  # Pillow leaves encoder options on an image that it saves.
    first.save(path, save_all=True, append_images=others, duration=200, **options)


ANAMORPHIC_VIDEOS = {
    "wide.mp4": ("-vf scale=320:480,setsar=2", Fraction(2)),
    "tall.mkv": ("-vf scale=640:240,setsar=1/2", Fraction(1, 2)),
    "wide.ts": ("-vf scale=320:480,setsar=2", Fraction(2)),
    "wide.avi": ("-vf scale=320:480,setsar=2 -c:v mjpeg -q:v 3", Fraction(2)),
    "container-tag.mkv": ("-vf scale=320:480,setsar=2 -c:v ffv1 -pix_fmt yuv420p10le", Fraction(2)),
}


@pytest.mark.parametrize("name", ANAMORPHIC_VIDEOS)
def test_sample_aspect_ratio_is_applied_and_kept_by_annotate(edgefer, find_program, video_path, name):
    options, ratio = ANAMORPHIC_VIDEOS[name]
    run_ffmpeg(find_program, "-i", video_path, "-frames:v", 10, *options.split(), name)
    expected = analyze_input(edgefer, video_path)[:10]
    actual = analyze_input(edgefer, name, "--annotate", "annotated.mp4")
    assert [face["label"] for row in actual for face in row["faces"]] == ["happy"] * 10
    stored_scale = np.array([0.5, 1] if ratio > 1 else [1, 0.5])
    np.testing.assert_allclose(get_face_centers(actual), get_face_centers(expected) * stored_scale, atol=6)
    with av.open("annotated.mp4") as annotated:
        stream = annotated.streams.video[0]
        assert stream.sample_aspect_ratio == ratio
        assert [stream.codec_context.width, stream.codec_context.height] == list(stored_scale * (640, 480))


def test_sample_aspect_ratio_combines_with_a_rotation_tag(edgefer, find_program, video_path):
    run_ffmpeg(find_program, "-i", video_path, "-frames:v", 3, "-vf", "scale=320:480,setsar=2", "wide.mp4")
    run_ffmpeg(find_program, "-i", "wide.mp4", "-c", "copy", "-metadata:s:v", "rotate=90", "tagged.mp4")
    run_ffmpeg(find_program, "-i", "tagged.mp4", "rotated.mp4")
    expected = get_face_centers(analyze_input(edgefer, "rotated.mp4"))
    assert len(expected) == 3
    actual = get_face_centers(analyze_input(edgefer, "tagged.mp4", "--annotate", "annotated.mp4"))
    np.testing.assert_allclose(actual, expected, atol=6)
    with av.open("annotated.mp4") as annotated:
        assert annotated.streams.video[0].sample_aspect_ratio == Fraction(1, 2)


def test_sample_aspect_ratio_may_change_within_a_stream(edgefer, find_program, video_path):
    run_ffmpeg(find_program, "-i", video_path, "-frames:v", 10, "square.h264")
    run_ffmpeg(find_program, "-i", video_path, "-frames:v", 10, "-vf", "scale=320:480,setsar=2", "wide.h264")
    Path("both.h264").write_bytes(Path("square.h264").read_bytes() + Path("wide.h264").read_bytes())
    assert [face["label"] for row in analyze_input(edgefer, "both.h264") for face in row["faces"]] == ["happy"] * 20


@pytest.mark.parametrize(("matrix", "tag"), [("bt709", "bt709"), ("bt601", "smpte170m")])
def test_video_is_decoded_with_its_tagged_colour_space(find_program, matrix, tag):
    green = (40, 200, 40)  # The wrong matrix gives an error of more than 20 in one channel.
    PIL.Image.new("RGB", (64, 64), green).save("green.png")
    encoding = ["-vf", f"scale=out_color_matrix={matrix}", "-colorspace", tag, "-pix_fmt", "yuv420p", "-c:v", "ffv1"]
    run_ffmpeg(find_program, "-i", "green.png", *encoding, "green.mkv")
    (frame,) = open_file_source(Path("green.mkv"), colour=True).read_frames()
    np.testing.assert_allclose(convert_to_bgr(frame.image)[32, 32], green, atol=3)


@pytest.mark.parametrize("name", ["snapshot.jpg", "snapshot.png"])
def test_sample_aspect_ratio_of_a_snapshot_is_applied(edgefer, find_program, video_path, name):
    run_ffmpeg(find_program, "-i", video_path, "-frames:v", 1, "-vf", "scale=214:480,setsar=3", name)
    (row,) = analyze_input(edgefer, name)
    assert [face["label"] for face in row["faces"]] == ["happy"]


def write_to_fifo(content):
    def write_content():
        with suppress(BrokenPipeError):
            Path("fifo").write_bytes(content)

    os.mkfifo("fifo")
    threading.Thread(target=write_content, daemon=True).start()
    return "fifo"


PIPED_VIDEOS = {
    "video.mjpeg": "-q:v 3",
    "video.ts": "-c copy",
    "video.mkv": "-c:v mjpeg",
    "trailing-index.mp4": "-c:v mjpeg",
    "leading-index.mp4": "-c copy -movflags faststart",
    "video.pngs": "-vf scale=160:120 -f image2pipe -c:v png",
}


@pytest.mark.parametrize("name", PIPED_VIDEOS)
def test_piped_video_gives_the_same_rows_as_its_file(edgefer, find_program, video_path, monkeypatch, name):
    monkeypatch.setattr("edgefer.capture.video.WORKER_COUNT", 3)
    run_ffmpeg(find_program, "-i", video_path, *PIPED_VIDEOS[name].split(), name)
    expected = analyze_input(edgefer, name)
    assert len(expected) == 30
    assert analyze_input(edgefer, write_to_fifo(Path(name).read_bytes())) == expected


@pytest.mark.parametrize("path", ["-", "/dev/stdin"])
def test_standard_input_keeps_every_frame(find_program, video_path, path):
    run_ffmpeg(find_program, "-i", video_path, "-q:v", 3, "video.mjpeg")
    command = [*EDGEFER, "run", "--input", path, "--output", "out.jsonl"]
    subprocess.run(command, input=Path("video.mjpeg").read_bytes() * 2, check=True)
    assert len(read_json_lines("out.jsonl")) == 60


@pytest.mark.parametrize(("name", "page_count"), [("a.tiff", 3), ("a.webp", 3), ("a.png", 3), ("a.jpg", 1)])
def test_piped_image_is_read_as_an_image(edgefer, pages, name, page_count):
    if page_count > 1:
        save_pages(pages, name)
    else:
        pages[0].save(name)
    actual = analyze_input(edgefer, write_to_fifo(Path(name).read_bytes()))
    assert [row["file"] for row in actual] == ["fifo"] * page_count
    np.testing.assert_allclose(get_face_centers(actual), FACE_POSITIONS[:page_count], atol=10)


def test_pipe_that_needs_seeking_has_a_size_limit(edgefer, find_program, video_path, monkeypatch):
    monkeypatch.setattr("edgefer.capture.pipe.MAX_BUFFERED_BYTES", 1000)
    run_ffmpeg(find_program, "-i", video_path, "-c:v", "mjpeg", "video.mp4")
    assert "exceeds the limit" in edgefer.assert_error("run", "--input", write_to_fifo(Path("video.mp4").read_bytes()))


def test_empty_or_looped_pipe_is_an_error(edgefer):
    assert "Cannot read the video /dev/null" in edgefer.assert_error("run", "--input", "/dev/null")
    assert "cannot be replayed" in edgefer.assert_error("run", "--input", "/dev/null", "--loop")


def test_signal_ends_a_run_whose_pipe_is_idle(find_program, video_path):
    run_ffmpeg(find_program, "-stream_loop", 7, "-i", video_path, "-c", "copy", "video.mkv")
    command = [*EDGEFER, "run", "--input", "/dev/stdin", "--output", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        threading.Thread(target=lambda: process.stdin.write(Path("video.mkv").read_bytes()), daemon=True).start()
        while json.loads(process.stdout.readline())["frame"] < 220:
            pass
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 128 + signal.SIGTERM


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.tiff", "a.gif", "no-suffix"])
def test_every_page_of_an_image_has_a_row(edgefer, pages, name):
    save_pages(pages, name, format="TIFF" if name == "no-suffix" else None)
    actual = analyze_input(edgefer, name, "--annotate", "annotated.mp4")
    assert [row["frame"] for row in actual] == [0, 1, 2]
    is_animation = name.endswith(("webp", "png", "gif"))
    assert [row["time_s"] for row in actual] == pytest.approx([0, 0.2, 0.4] if is_animation else [0, 0, 0])
    assert [len(row["faces"]) for row in actual[::2]] == [1, 1]
    with av.open("annotated.mp4") as annotated:
        times_s = [frame.time for frame in annotated.decode(video=0)]
    assert times_s == pytest.approx([0, 0.2, 0.4] if is_animation else [0, 1, 2])
    assert ".mp4" in edgefer.assert_error("run", "--input", name, "--annotate", "annotated.png")


@pytest.mark.parametrize("process_count", [1, 2])
def test_directory_gives_every_page_of_every_image(edgefer, pages, monkeypatch, process_count):
    monkeypatch.setattr("edgefer.pipeline.batch.MIN_MULTIPROCESS_IMAGES", 2 if process_count > 1 else 300)
    monkeypatch.setattr("edgefer.pipeline.batch.WORKER_COUNT", process_count)
    Path("images").mkdir()
    save_pages(pages, "images/a.gif")
    save_pages(pages, "images/b.tif")
    pages[0].save("images/c.jpg")
    actual = analyze_input(edgefer, "images")
    assert [row["file"] for row in actual] == ["a.gif"] * 3 + ["b.tif"] * 3 + ["c.jpg"]
    assert [row["frame"] for row in actual] == list(range(7))
    np.testing.assert_allclose(get_face_centers(actual), (FACE_POSITIONS * 3)[:7], atol=10)


def test_auxiliary_image_in_an_mpo_jpeg_is_not_a_page(edgefer, pages):
    save_pages(pages[:2], "phone.jpg", format="MPO")
    assert len(analyze_input(edgefer, "phone.jpg", "--annotate", "annotated.png")) == 1


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.gif", "a.webp"])
def test_truncated_multi_page_image_is_an_error(edgefer, pages, name):
    Path("images").mkdir()
    save_pages(pages, name)
    content = Path(name).read_bytes()
    for fraction in (0.34, 0.5, 0.67, 0.9):
        Path("images", name).write_bytes(content[: int(len(content) * fraction)])
        assert name in edgefer.assert_error("run", "--input", "images")


def test_directory_follows_links_once_and_reports_skipped_videos(edgefer, pages, video_path):
    Path("images/inner").mkdir(parents=True)
    Path("external").mkdir()
    pages[0].save("images/inner/a.jpg")
    pages[0].save("external/b.jpg")
    target_by_link = {"images/linked": "external", "external/back": "images", "external/self": "external"}
    for link, target in target_by_link.items():
        Path(link).symlink_to(Path(target).absolute())
    Path("images/night.mp4").symlink_to(video_path)
    result = edgefer.assert_success("run", "--input", "images", "--output", "out.jsonl")
    assert [row["file"] for row in read_json_lines("out.jsonl")] == ["inner/a.jpg", "linked/b.jpg"]
    assert "night.mp4" in result.stderr


def test_second_video_stream_gets_a_warning_and_cover_art_does_not(edgefer, find_program, video_path, pages):
    pages[0].save("cover.jpg")
    copy_both_inputs = ["-map", 0, "-map", 1, "-c", "copy"]
    run_ffmpeg(find_program, "-i", video_path, "-i", video_path, *copy_both_inputs, "two.mkv")
    run_ffmpeg(
        find_program,
        "-i",
        video_path,
        "-i",
        "cover.jpg",
        *copy_both_inputs,
        "-disposition:v:1",
        "attached_pic",
        "cover.mp4",
    )
    assert "2 video streams" in edgefer.assert_success("run", "--input", "two.mkv").stderr
    assert "video streams" not in edgefer.assert_success("run", "--input", "cover.mp4").stderr


def test_image_over_the_face_limit_is_reported_and_others_are_analyzed(edgefer, portrait, pages, monkeypatch):
    monkeypatch.setattr("edgefer.vision.detector.MAX_FACES", 1)
    Path("images").mkdir()
    PIL.Image.fromarray(render_scene(portrait, (160, 180, 90, 0), (480, 180, 90, 0))[..., 1]).save("images/crowd.png")
    pages[0].save("images/single.png")
    result = edgefer("run", "--input", "images", "--output", "out.jsonl")
    assert result.returncode == 1
    assert "crowd.png: The image has more than 1 faces" in result.stderr
    assert [row["file"] for row in read_json_lines("out.jsonl")] == ["single.png"]


@pytest.mark.parametrize("name", ["portrait.heic", "renamed.jpg", "no-suffix"])
def test_heic_is_decoded(edgefer, pages, name):
    pillow_heif = pytest.importorskip("pillow_heif")
    content = io.BytesIO()
    pillow_heif.from_pillow(pages[0]).save(content, quality=80, enc_params={"preset": "ultrafast"})
    Path(name).write_bytes(content.getvalue())
    (row,) = analyze_input(edgefer, name)
    assert [face["label"] for face in row["faces"]] == ["happy"]


def test_heic_without_its_decoder_names_the_format_and_the_remedy(edgefer, monkeypatch):
    PIL.Image.init()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(PIL.Image, "ID", [name for name in PIL.Image.ID if name != "HEIF"])
    Path("image.jpg").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(100))
    message = edgefer.assert_error("run", "--input", "image.jpg")
    assert "HEIC" in message
    assert ".[heic]" in message
