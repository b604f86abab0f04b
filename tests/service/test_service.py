"""The service as a process, against real servers."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from edgefer.datasets.astronaut import write_video
from edgefer.service import systemd
from edgefer.service.config import Thresholds, load_settings
from support.helpers import CHECKOUT, EDGEFER, read_json_lines
from support.servers import Browser, NotifySocket, Process, find_free_port, wait_until

# Inference hangs from one second into the video.
HANGING_SERVICE_SCRIPT = """
import sys, time
from edgefer import Analyzer
from edgefer.cli.main import main
from edgefer.service import reconnecting_reader
reconnecting_reader.HANG_TIMEOUT_S = 0.5
process = Analyzer.process
Analyzer.process = lambda analyzer, image, time_s: time.sleep(999) if time_s > 1 else process(analyzer, image, time_s)
main(sys.argv[1:])
"""


def start_robot(stack, broker, *flags, **environment):
    return Process(stack, *EDGEFER, "run", "--mqtt", broker.url, "--robot", "r", *flags, **environment)


def get_states(listener):
    statuses = listener.get_bodies("status")
    return [camera["state"] for camera in statuses[-1]["cameras"]] if statuses else None


def get_events(listener):
    return [(body["event"], body["kind"], body["camera"]) for body in listener.get_bodies("alerts")]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_cameras_fail_independently_and_reconnect_at_another_resolution(stack, broker, camera, fault):
    Path("bed.url").write_text(camera.url.replace("//", "//nurse:s3cret@"))
    Path("c.toml").write_text(
        '[[cameras]]\nname = "bed"\nsource_file = "bed.url"\n[[cameras]]\nname = "door"\nsource = "/dev/missing"'
    )
    listener = broker.connect_client("edgefer/#")
    robot = start_robot(stack, broker, "--config", "c.toml")
    wait_until(lambda: get_states(listener) == ["watching", "camera_down"])
    camera.publisher.process.send_signal(fault)
    wait_until(lambda: get_states(listener) == ["camera_down"] * 2)
    camera.publisher.kill()
    write_video(Path("small.mp4"), 1, (320, 240))
    camera.publish("small.mp4")
    wait_until(lambda: ("cleared", "camera_down", "bed") in get_events(listener))
    assert get_events(listener)[-3:-1] == [("raised", "camera_down", "door"), ("raised", "camera_down", "bed")]
    assert robot.stop() == 0
    assert robot.output.count("waiting. There is no camera /dev/missing") == 1
    assert "s3cret" not in robot.output + str(listener.received)
    assert wait_until(lambda: not listener.get_bodies("status")[-1]["online"])
    assert {body["camera"] for body in listener.get_bodies("summary")} == {"bed", "door"}


def test_readiness_waits_for_a_frame_and_a_kill_publishes_the_last_will(stack, broker, camera):
    camera.publisher.kill()
    notify_socket = NotifySocket(stack)
    listener = broker.connect_client("edgefer/#")
    robot = start_robot(
        stack, broker, "--camera", camera.url.replace("//", "//nurse:s3cret@"), NOTIFY_SOCKET=notify_socket.address
    )
    notifications = [notify_socket.receive_message() for _ in range(2)]
    assert all("EXTEND_TIMEOUT_USEC" in message and "READY" not in message for message in notifications)
    assert "Cannot open the stream" in notifications[-1]["STATUS"]
    assert b"s3cret" not in Path(f"/proc/{robot.process.pid}/cmdline").read_bytes()
    camera.publish()
    wait_until(lambda: "READY" in notify_socket.receive_message())
    robot.kill()
    wait_until(lambda: not listener.get_bodies("status")[-1]["online"])
    late_listener = broker.connect_client("edgefer/+/status")
    assert wait_until(lambda: late_listener.get_bodies("status"))[0]["online"] is False


def test_watchdog_notifications_stop_when_inference_hangs(stack, broker, video_path):
    notify_socket = NotifySocket(stack)
    listener = broker.connect_client("edgefer/#")
    Process(
        stack,
        sys.executable,
        "-c",
        HANGING_SERVICE_SCRIPT,
        "run",
        "--input",
        video_path,
        "--loop",
        "--mqtt",
        broker.url,
        NOTIFY_SOCKET=notify_socket.address,
    )
    wait_until(lambda: "WATCHDOG" in notify_socket.receive_message())
    wait_until(lambda: get_events(listener) == [("raised", "camera_down", "main")])
    wait_until(lambda: notify_socket.receive_message(2.5) is None)


def test_context_is_set_by_mqtt_and_by_command_and_a_pause_persists_across_a_restart(
    stack, broker, edgefer, video_path
):
    Path("c.toml").write_text('robot = "r"\nstate_folder = "state"\n[[cameras]]\nsource = 0\nbed = 4')
    listener = broker.connect_client("edgefer/#")
    flags = "--config", "c.toml", "--input", video_path, "--loop", "--output", "out.jsonl", "--overwrite"
    robot = start_robot(stack, broker, *flags)
    wait_until(lambda: get_states(listener) == ["watching"])
    listener.send("edgefer/r/context", {"bde": "5"})
    listener.send("edgefer/r/context", {"bed": "5", "driving": True})
    wait_until(lambda: get_states(listener) == ["driving"])
    assert "`bde`" in robot.output
    context = json.loads(
        edgefer.assert_success("service", "context", "--config", "c.toml", "--parked", "--pause").stdout
    )
    assert (context["bed"], context["driving"], context["paused"]) == ("5", False, True)
    wait_until(lambda: get_states(listener) == ["paused"])
    robot.kill()
    records = read_json_lines("out.jsonl")
    wait_until(lambda: not get_states(listener))
    robot.start()
    wait_until(lambda: get_states(listener) == ["paused"])
    assert read_json_lines("out.jsonl") == records
    listener.send("edgefer/r/context", {"paused": False})
    wait_until(lambda: get_states(listener) == ["watching"])
    assert {path.name.partition("-")[0] for path in Path("state").iterdir()} == {"r.context.json", "r.outbox.sqlite"}


def test_live_page_requires_its_token_and_a_known_host_header(stack, video_path, edgefer):
    port = find_free_port()
    assert "--token-file" in edgefer.assert_error("run", "--input", video_path, "--serve", f"0.0.0.0:{port}")
    Path("token").write_text("sixteen-characters-or-more\n")
    Process(
        stack, *EDGEFER, "run", "--input", video_path, "--loop", "--serve", port, "--token-file", "token", port=port
    )
    browser = Browser(port)
    wait_until(lambda: browser.open("/healthz")[0] == 200)
    assert [browser.open(path)[0] for path in ("/", "/picture/0", "/metrics", "/?token=%C3%A9")] == [401] * 4
    metrics = browser.open("/metrics", Authorization="Bearer sixteen-characters-or-more")[1]
    assert 'edgefer_state{camera="main",state="watching"} 1.0' in metrics
    assert browser.open("/?token=sixteen-characters-or-more")[0] == 200
    assert "JFIF" in browser.open("/picture/0")[1]
    assert browser.open("/picture/0", Host="rebound.example")[0] == 403


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[alerts]\ndistres_s = 3", "distres_s"),
        ("[alerts]\ndistress_s = nan", "distress_s"),
        ("[alerts]\nquiet_hours = ['10pm', '6:00']", "quiet_hours"),
        ("region = [0, 0, 640, 480]", "region"),
        ("[[cameras]]\nsource = '1'", "unique name"),
        ("[mqtt]\nurl = 'broker:1883'", "mqtt://HOST:PORT"),
        ("[mqtt]\nurl = 'mqtt://broker'\npassword_file = 'missing'", "missing"),
        ("[mqtt]\nurl = 'mqtt://broker'\nca_file = 'ca.pem'", "mqtts://"),
        ("[models]\nengine = 'missing.plan'", "missing.plan"),
        ("[alerts", "not valid TOML"),
    ],
)
def test_check_names_the_invalid_setting(edgefer, text, message):
    Path("c.toml").write_text(f"[[cameras]]\nsource = '0'\n{text}")
    assert message in edgefer.assert_error("service", "check", "--config", "c.toml")


def test_example_settings_show_every_key():
    text = re.sub(r"(?m)^# (\w+ = )", r"\1", (CHECKOUT / "deploy/edgefer.toml").read_text())
    Path("all.toml").write_text(re.sub(r"(?m)^source = .*", "", text))
    settings = load_settings(Path("all.toml"))
    for table in (
        settings.cameras[0],
        settings.models,
        settings.alerts,
        settings.mqtt,
        settings.webhook,
        settings.serve,
    ):
        assert all(f"\n{key} = " in text for key in table.__struct_fields__)
    assert settings.alerts == Thresholds(
        distress_labels=("angry", "disgust", "fear", "sad"), quiet_hours=("22:00", "06:30")
    )


@pytest.mark.workstation
def test_units_verify_and_are_hardened(edgefer, find_program):
    edgefer.assert_success("service", "install", "--root", "image")
    assert "is valid" in edgefer.assert_success("service", "check", "--config", "image/etc/edgefer/edgefer.toml").stdout
    Path("image/etc/edgefer/edgefer.toml").write_text("custom")
    edgefer.assert_success("service", "install", "--root", "image")
    assert Path("image/etc/edgefer/edgefer.toml").read_text() == "custom"
    for unit in ("image/etc/systemd/system/edgefer.service", *(CHECKOUT / "deploy").glob("*.service")):
        for arguments in (["verify", "--recursive-errors=no"], ["security", "--offline=true", "--threshold=30"]):
            result = subprocess.run([find_program("systemd-analyze"), *arguments, unit], capture_output=True, text=True)
            assert (result.returncode, result.stderr) == (0, "")


def test_check_resolves_engines_in_the_units_state_directory(edgefer, monkeypatch):
    config = Path("edgefer.toml").resolve()
    state = Path("state").resolve()
    monkeypatch.setattr("edgefer.cli.commands.service.CONFIG", config)
    monkeypatch.setattr("edgefer.service.control.CONFIG", config)
    monkeypatch.setattr("edgefer.service.control.STATE_DIRECTORY_PATH", state)
    config.write_text('[[cameras]]\nsource = "0"\n[models]\nengine = "custom"\n')
    edgefer.assert_success("export", "nano", "--output", "engines/custom.tflite")
    state.mkdir()
    assert "There is no model 'custom'" in edgefer.assert_error("service", "check")
    Path("engines").rename(state / "engines")
    assert "is valid" in edgefer.assert_success("service", "check").stdout


def test_restart_backoff_grows_after_each_failure_and_resets_after_a_clean_exit(monkeypatch):
    delays_s = []
    monkeypatch.setenv("RUNTIME_DIRECTORY", "edgefer")
    Path("edgefer").mkdir()
    monkeypatch.setattr(systemd.time, "sleep", delays_s.append)
    for _ in range(4):
        with pytest.raises(RuntimeError), systemd.restart_backoff():
            raise RuntimeError
    for _ in range(2):
        with systemd.restart_backoff():
            pass
    assert delays_s == [1, 3, 7, 15]
