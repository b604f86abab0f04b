"""The ward service under faults, against mediamtx, ffmpeg and Mosquitto on loopback.

usage: faults.py [SECTION...]. The sections are streams, delivery, machine (which needs root) and endurance.
"""

from __future__ import annotations

import itertools
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Callable

import numpy as np
from common import EDGEFER, Rows, get_video_path, read_memory_mb, read_video, run_sections

from edgefer import Analyzer, Image
from edgefer.capture.base import Frame
from edgefer.datasets.astronaut import write_video
from edgefer.messaging.schema import FULL_FRAME, Context
from edgefer.service.config import Thresholds
from edgefer.service.monitor import Monitor
from support.servers import Broker, Camera, Process, kill_writers, raise_alerts, start_publisher, wait_until

# One process's wall clock runs an hour ahead for each byte in the file `offset`.
STEPPED_CLOCK_SOURCE = """
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *now) {
    struct stat file;
    int failed = syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_REALTIME && !stat("offset", &file)) now->tv_sec += 3600 * file.st_size;
    return failed;
}
"""


ENDURANCE_FRAME_COUNT = 1_000_000


def time_until(predicate: Callable[[], object]) -> str:
    """Return the formatted time until `predicate` is true."""
    started_at = time.monotonic()
    wait_until(predicate, 120)
    return f"{time.monotonic() - started_at:.1f} s"


def measure_streams(stack: ExitStack) -> Rows:
    """Time the reporting of RTSP outages, and the recovery from them."""
    for name, size in (("large", (1280, 720)), ("small", (640, 480))):
        write_video(Path("raw.mp4"), 2, size)
        subprocess.run(["ffmpeg", "-v", "error", "-i", "raw.mp4", "-g", "60", "-bf", "0", f"{name}.mp4"], check=True)
    broker = Broker(stack)
    camera = Camera(stack, "large.mp4")
    output_path = Path("out.jsonl")
    listener = broker.connect_client("edgefer/#")
    Process(stack, EDGEFER, "run", "--camera", camera.url, "--mqtt", broker.url, "--output", output_path)
    wait_until(lambda: output_path.exists() and output_path.stat().st_size)

    def measure_outage(signal_number: signal.Signals, restore_stream: Callable[[], None]) -> str:
        alert_count = len(listener.get_bodies("alerts"))
        camera.publisher.process.send_signal(signal_number)
        report_time = time_until(lambda: len(listener.get_bodies("alerts")) > alert_count)
        time.sleep(2)
        output_size = output_path.stat().st_size
        restore_stream()
        recovery_time = time_until(lambda: output_path.stat().st_size > output_size)
        wait_until(lambda: len(listener.get_bodies("alerts")) > alert_count + 1)
        return f"Reported after {report_time}. Results again {recovery_time} after its return"

    def resume_stream() -> None:
        camera.publisher.process.send_signal(signal.SIGCONT)

    yield "RTSP stream killed", measure_outage(signal.SIGKILL, camera.publish)
    yield "Stream stalled", measure_outage(signal.SIGSTOP, resume_stream)
    yield "Stream back at another size", measure_outage(signal.SIGKILL, lambda: camera.publish("small.mp4"))
    bytes_per_s = listener.get_bodies("status")[-1]["uplink_bytes_per_s"]
    yield "Uplink over those faults, with one camera", f"{bytes_per_s:.0f} bytes a second"


def measure_delivery(stack: ExitStack) -> Rows:
    """Measure an alert's latency, and check for losses across a broker outage and kills of the outbox's writer."""
    broker = Broker(stack)
    listener = broker.connect_client("edgefer/r/alerts", name="listener")
    publisher = start_publisher(stack, mqtt={"url": broker.url})
    wait_until(lambda: not publisher.get_errors())
    arrival_times = []
    latencies_s = []
    record_message = listener.on_message
    listener.on_message = lambda *_: arrival_times.append(time.perf_counter())
    for _ in range(300):
        started_at = time.perf_counter()
        raise_alerts(publisher, 1, event="cleared")
        latencies_s.append(wait_until(lambda: arrival_times and arrival_times.pop()) - started_at)
    p50_ms, p99_ms = 1000 * np.percentile(latencies_s, [50, 99])
    yield (
        "No fault: from an alert's raising to a local subscriber",
        f"{p50_ms:.1f} ms at p50, and {p99_ms:.1f} ms at p99",
    )

    listener.on_message = record_message
    wait_until(lambda: not publisher.count_unsent())
    broker.stop()
    raise_alerts(publisher, 1000)
    broker.start()
    duration = time_until(lambda: len(listener.received) >= 1000)
    is_ordered = [body["id"] for body in listener.get_bodies("alerts")] == list(map(str, range(1000)))
    order = "in order" if is_ordered else "OUT OF ORDER"
    yield (
        "Broker down while 1,000 alerts are raised",
        f"{len(listener.received):,} delivered, {order}, {duration} after its return",
    )

    reported_ids, stored_ids = kill_writers(100)
    lost_count = len(set(reported_ids) - set(stored_ids))
    yield "`kill -9` while writing the outbox, 100 times", f"{lost_count} of {len(reported_ids):,} stored alerts lost"


def measure_machine(stack: ExitStack) -> Rows:
    """Measure the alert interval across clock steps and a full disk. Mounting the small disk needs root."""
    Path("disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", "disk"], check=True)
    stack.callback(subprocess.run, ["umount", "disk"])
    Path("c.toml").write_text('state_folder = "disk"\n[alerts]\nface_lost_s = 0.5\nclear_s = 0.1\ncooldown_s = 0.5')
    offset_path = Path("offset")
    offset_path.touch()
    library_path = Path("clock.so").absolute()
    compile_command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library_path]
    subprocess.run(compile_command, input=STEPPED_CLOCK_SOURCE.encode(), check=True)
    broker = Broker(stack)
    listener = broker.connect_client("edgefer/#")
    flags = "--config", "c.toml", "--input", get_video_path("face_then_noface.mov"), "--loop", "--mqtt", broker.url
    Process(stack, EDGEFER, "run", *flags, LD_PRELOAD=str(library_path))

    def measure_alert_interval() -> str:
        """Each loop of the video raises and clears one face_lost, which is two messages."""
        start_count = len(listener.get_bodies("alerts"))
        arrival_times = []
        for count in (start_count + 2, start_count + 4, start_count + 6):
            wait_until(lambda count=count: len(listener.get_bodies("alerts")) >= count)
            arrival_times.append(time.monotonic())
        last_at = listener.get_bodies("alerts")[-1]["at"]
        return f"An alert every {np.diff(arrival_times).mean():.1f} s, the last dated {last_at[11:16]}"

    yield "No fault: a face that leaves in each loop of a video", measure_alert_interval()
    for step, offset_hours in (("forward 9 hours", 9), ("back 6 hours", 3)):
        offset_path.write_text("h" * offset_hours)
        yield f"Clock stepped {step}", measure_alert_interval()
    with suppress(OSError):
        Path("disk/filler").write_bytes(bytes(2**20))
    interval = measure_alert_interval()
    yield (
        "The outbox's disk full",
        f"{interval}. Problems reported: {len(listener.get_bodies('status')[-1]['problems'])}",
    )


def measure_endurance(_: ExitStack) -> Rows:
    """Track resource use of the analyzer and the monitor, without a decoder. The face leaves every few seconds."""
    frames, _rate = read_video("face_then_noface.mov")
    images = [Image.from_array(np.ascontiguousarray(frame[..., 1])) for frame in frames]
    context = Context(camera="main", bed="1", driving=False, paused=False, region=FULL_FRAME)
    monitor = Monitor("r", context, Thresholds(face_lost_s=0.5, clear_s=0.5), lambda alert: None)
    indexed_images = enumerate(itertools.cycle(images))
    batch_size = ENDURANCE_FRAME_COUNT // 10
    with Analyzer() as analyzer:
        for batch_count in range(1, 11):
            started_at = time.process_time()
            for index, image in itertools.islice(indexed_images, batch_size):
                monitor.write(Frame(index, index / 30, image, None, 0, 0), analyzer.process(image, index / 30))
            frame_ms = 1000 * (time.process_time() - started_at) / batch_size
            descriptor_count = len(os.listdir("/proc/self/fd"))
            usage = f"{read_memory_mb(os.getpid()):.1f} MB, {descriptor_count} descriptors, {frame_ms:.2f} ms a frame"
            if batch_count in (1, 5, 10):
                yield f"After {batch_count * batch_size:,} frames", usage


if __name__ == "__main__":
    run_sections(sys.argv[1:], measure_streams, measure_delivery, measure_machine, measure_endurance)
