"""Dark, covered, frozen and strobed cameras, on generated and compressed video."""

import io

import av
import cv2
import numpy as np
import pytest

from support.bedside import (
    CRYING,
    HEIGHT,
    WIDTH,
    Head,
    MonitorHarness,
    add_noise,
    analyse_room,
    render_room,
    script_room,
)

RATE = 5
ENCODER_OPTIONS = {
    "default": {"crf": "23", "preset": "veryfast"},
    "coarse": {"crf": "30", "preset": "veryfast"},
    "low latency": {"crf": "23", "preset": "ultrafast", "tune": "zerolatency"},
}
# With a capped bit rate, the quantiser changes in every frame.
CAPPED_OPTIONS = {"b": "100k", "maxrate": "100k", "bufsize": "100k", "preset": "veryfast", "tune": "zerolatency"}


def draw_overlay(pixels, time_s):
    """Return `pixels` with a running clock and a camera's name."""
    pixels = pixels.copy()
    for text, origin in ((f"2030-01-01 03:00:{int(time_s):02}", (8, 20)), ("BED 4", (200, len(pixels) - 8))):
        cv2.putText(pixels, text, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.5, 255, 1)
    return pixels


def compress_video(frames, options):
    """Return the grey `frames` as they decode from H.264 with a key frame every 2 s."""
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", RATE, options={**options, "g": str(2 * RATE), "threads": "1"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "gray")))
        container.mux(stream.encode())
    file.seek(0)
    with av.open(file) as container:
        return [frame.to_ndarray(format="gray") for frame in container.decode(video=0)]


def play_frames(frames, rate=RATE):
    """Return the `MonitorHarness` after `frames`, in which no face is located, and the state after each."""
    remaining = iter(frames)
    with MonitorHarness() as harness:
        return harness, harness.play_scene(len(frames) / rate, lambda _: (next(remaining), []), rate)


def render_portrait(portrait, has_overlay, noise_sigma):
    """Return 28 s of a motionless scene."""
    rng = np.random.default_rng(0)
    grey = cv2.cvtColor(portrait[:208, 64:384], cv2.COLOR_BGR2GRAY)
    frames = [add_noise(grey, rng, noise_sigma) for _ in range(28 * RATE)]
    return [draw_overlay(pixels, index / RATE) for index, pixels in enumerate(frames)] if has_overlay else frames


@pytest.mark.parametrize("has_overlay", [False, True])
@pytest.mark.parametrize("encoder", ENCODER_OPTIONS)
def test_compressed_frozen_video_is_blind_after_15_s(portrait, encoder, has_overlay):
    frames = render_portrait(portrait, has_overlay, 0)
    harness, _ = play_frames(compress_video(frames, ENCODER_OPTIONS[encoder]))
    assert harness.events == [(pytest.approx(15, abs=1.5), "+camera_blind")]
    assert harness.alerts[0].text == "Camera blind. The image is frozen."


@pytest.mark.parametrize("noise_sigma", [1, 3])
@pytest.mark.parametrize("encoder", ENCODER_OPTIONS)
def test_compressed_quiet_room_is_never_frozen(portrait, encoder, noise_sigma):
    frames = render_portrait(portrait, True, noise_sigma)
    _, states = play_frames(compress_video(frames, ENCODER_OPTIONS[encoder]))
    assert "camera_blind" not in states


@pytest.mark.parametrize(("noise_sigma", "expected_state"), [(0, "camera_blind"), (0.5, "no_face")])
def test_frozen_video_and_quiet_room_are_distinguished_at_a_capped_bit_rate(noise_sigma, expected_state):
    rng = np.random.default_rng(0)
    room = render_room([Head(240)])
    frames = [draw_overlay(add_noise(room, rng, noise_sigma), index / RATE) for index in range(30 * RATE)]
    _, states = play_frames(compress_video(frames, CAPPED_OPTIONS))
    assert set(states) == {"no_face", expected_state}
    assert states[-1] == expected_state


@pytest.mark.parametrize("rate", [0.2, 1, 15])
def test_camera_that_freezes_on_a_face_is_blind_until_it_recovers(rate):
    room = script_room(Head(240))
    pixels, faces = room(99)
    with MonitorHarness() as harness:
        harness.play_scene(20, room, rate)
        harness.play_scene(20, lambda time_s: (draw_overlay(pixels, time_s), faces), rate)
        harness.play_scene(25, room, rate)
    assert harness.event_names == ["+camera_blind", "-camera_blind"]
    assert harness.events[0][0] == pytest.approx(35, abs=0.6)


def test_blinking_without_noise_is_not_frozen():
    pixels, faces = script_room(Head(240))(0)
    blinking = cv2.rectangle(pixels.copy(), (220, 122), (260, 134), 170, cv2.FILLED)
    with MonitorHarness() as harness:
        states = harness.play_scene(25, lambda time_s: (blinking if time_s % 6 < 1 else pixels, faces), rate=2)
    assert set(states) == {"watching"}


@pytest.mark.parametrize("rate", [0.2, 1, 10])
@pytest.mark.parametrize(("level", "noise_sigma", "cause"), [(4, 3, "dark"), (110, 0, "covered"), (110, 8, "covered")])
def test_blank_image_under_an_overlay_is_blind_after_5_s(level, noise_sigma, cause, rate):
    rng = np.random.default_rng(0)
    blank = np.tile(np.linspace(level, 1.2 * level, WIDTH).astype(np.uint8), (HEIGHT, 1))
    frames = [draw_overlay(add_noise(blank, rng, noise_sigma), index / rate) for index in range(round(10 * rate))]
    harness, _ = play_frames(frames, rate)
    assert harness.events == [(pytest.approx(5, abs=0.2), "+camera_blind")]
    assert cause in harness.alerts[0].text


def test_dim_empty_room_is_not_blind():
    rng = np.random.default_rng(0)
    _, states = play_frames([add_noise(render_room([]) // 5, rng, 3) for _ in range(8 * RATE)])
    assert set(states) == {"no_face"}


@pytest.mark.parametrize(("rate", "period", "lit_index"), [(2, 2, 1), (15, 2, 1), (30, 2, 0), (30, 2, 1), (25, 3, 2)])
def test_strobed_camera_finds_the_face_in_every_lit_frame(analyzer, rate, period, lit_index):
    def strobe(pixels, time_s):
        return pixels if round(time_s * rate) % period == lit_index else pixels // 50

    get_frame = analyse_room(analyzer, lambda _: [Head(240, expression=CRYING)], strobe)
    face_counts = []

    def count_faces(time_s):
        pixels, faces = get_frame(time_s)
        face_counts.append(len(faces))
        return pixels, faces

    with MonitorHarness() as harness:
        states = harness.play_scene(6, count_faces, rate)
    assert set(face_counts[lit_index::period]) == {1}
    assert set(states[lit_index:]) == {"watching", "distress"}
    assert harness.events == [(pytest.approx(4, abs=0.6), "+distress")]


@pytest.mark.parametrize("rate", [1, 4, 20])
def test_strobed_empty_room_is_not_blind(rate):
    rng = np.random.default_rng(0)
    frames = [add_noise(render_room([]) // (1 if index % 2 else 50), rng) for index in range(8 * rate)]
    assert set(play_frames(frames, rate)[1]) == {"no_face"}
