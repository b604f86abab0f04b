"""`ThreadedFrameReader`: frame dropping, backpressure and stall detection."""

import threading

import numpy as np
import pytest

from edgefer import Image
from edgefer.capture.base import Frame, Source
from edgefer.capture.reader import ThreadedFrameReader
from edgefer.errors import SourceError

BLACK_IMAGE = Image.from_array(np.zeros((4, 4), np.uint8))


class BlockingSource(Source):
    """Yields one frame, and the rest once `resume` is set. Frames are `interval_s` apart on a simulated clock."""

    name = "fake"

    def __init__(self, live, frame_count, interval_s=1 / 30):
        self.live = live
        self.frame_count = frame_count
        self.interval_s = interval_s
        self.resume = threading.Event()
        self.finished = threading.Event()

    def read_frames(self):
        for number in range(self.frame_count):
            time_s = number * self.interval_s
            yield Frame(number=number, time_s=time_s, image=BLACK_IMAGE, file=None, captured_at=time_s, capture_s=0.0)
            self.resume.wait()
        self.finished.set()


def test_slow_consumer_gets_the_newest_live_frame_and_a_drop_count():
    source = BlockingSource(live=True, frame_count=50)
    with ThreadedFrameReader(source) as reader:
        frames = iter(reader)
        assert next(frames).number == 0
        source.resume.set()
        source.finished.wait()
        assert [frame.number for frame in frames] == [49]
    assert reader.dropped == 48


def test_file_source_keeps_every_frame_with_bounded_prefetch():
    source = BlockingSource(live=False, frame_count=50)
    source.resume.set()
    with ThreadedFrameReader(source) as reader:
        assert not source.finished.wait(0.2)
        assert [frame.number for frame in reader] == list(range(50))
    assert reader.dropped == 0


def test_stalled_live_source_raises_an_error(monkeypatch):
    monkeypatch.setattr("edgefer.capture.reader.MAX_STALL_TIMEOUT_S", 0)
    source = BlockingSource(live=True, frame_count=2)
    with ThreadedFrameReader(source) as reader:
        with pytest.raises(SourceError, match="sent no frame"):
            list(reader)
        source.resume.set()


@pytest.mark.parametrize(("interval_s", "frame_count", "expected_s"), [(0.03, 9, 4.5), (5, 9, 13), (0.03, 2, 13)])
def test_stall_timeout_follows_the_frame_interval(interval_s, frame_count, expected_s):
    source = BlockingSource(live=True, frame_count=frame_count, interval_s=interval_s)
    source.resume.set()
    with ThreadedFrameReader(source) as reader:
        list(reader)
        assert reader.get_stall_timeout_s() == expected_s
