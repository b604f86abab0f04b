"""Real servers on loopback, and robots and hubs as subprocesses. Files go to the working directory."""

import atexit
import json
import os
import random
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
import uuid
from collections import deque
from contextlib import closing, suppress
from datetime import datetime, timezone
from http.cookiejar import CookieJar
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import ClassVar

import cv2
import msgspec
import numpy as np
from paho.mqtt.client import CallbackAPIVersion, Client, MQTTv5
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from edgefer.datasets import astronaut
from edgefer.messaging.outbox import Outbox
from edgefer.messaging.schema import Alert
from edgefer.service.config import Settings
from edgefer.service.context_receiver import ContextReceiver
from edgefer.service.context_store import ContextStore
from edgefer.service.publisher import Publisher
from support.helpers import EDGEFER, render_scene

PASSWORD = "correct horse battery"
# Below Linux's ephemeral range, so that no outgoing connection takes the port of a server that is restarting.
TEST_PORTS = range(12_000, 32_000)
PORT_LOCKS = deque()
MAX_PORT_LOCK_COUNT = 32


def find_free_port():
    """Return a free loopback port, which no concurrent test process is given while this test may still use it."""
    rng = random.SystemRandom()  # Tests seed the global generator alike in each process.
    for port in rng.sample(TEST_PORTS, 100):
        lock = socket.socket(socket.AF_UNIX)
        try:
            lock.bind(f"\0edgefer-test-port-{port}")
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            lock.close()
            continue
        PORT_LOCKS.append(lock)
        if len(PORT_LOCKS) > MAX_PORT_LOCK_COUNT:
            PORT_LOCKS.popleft().close()
        return port
    raise OSError(f"found no free port in {TEST_PORTS}")


atexit.register(lambda: [lock.close() for lock in PORT_LOCKS])


def wait_until(predicate, timeout_s=30):
    """Return the first true result of `predicate`. The timeout only keeps a failing test from hanging."""
    deadline = time.monotonic() + timeout_s
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_s} s"
        time.sleep(0.02)
    return result


def get_source_environment(source):
    """Return the environment in which a process imports edgefer from the directory `source`, if one is given."""
    return {"PYTHONPATH": str(source)} if source else {}


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


class Process:
    """A restartable subprocess whose output is appended to a file. With `port`, `start` waits until it listens."""

    def __init__(self, stack, *command, port=None, **environment):
        self.command = list(map(str, command))
        self.port = port
        # With the fault handler, a crash leaves a traceback in the log.
        self.environment = {**os.environ, "PYTHONFAULTHANDLER": "1", **environment}
        self.log = Path(f"process-{time.monotonic_ns()}.log").absolute()
        stack.callback(self.kill)
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, env=self.environment)
        if self.port:
            wait_until(lambda: self.process.poll() is not None or is_listening(self.port), 60)
            assert self.process.poll() is None, self.output

    @property
    def output(self):
        return self.log.read_text()

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def kill(self):
        self.process.kill()
        self.process.wait()


class RecordingClient(Client):
    """A connected MQTT client. `received` holds the topic and decoded JSON of each message that matches `patterns`."""

    def __init__(self, port, patterns, user, name):
        super().__init__(CallbackAPIVersion.VERSION2, name, protocol=MQTTv5)
        self.received = []
        self.subscribed = threading.Event()
        self.on_message = lambda _, __, message: self.received.append((message.topic, json.loads(message.payload)))
        self.on_connect = lambda *_: self.subscribe([(pattern, 1) for pattern in patterns or ["unused"]])
        self.on_subscribe = lambda *_: self.subscribed.set()
        self.username_pw_set(user, user and PASSWORD)
        self.reconnect_delay_set(1, 1)
        properties = Properties(PacketTypes.CONNECT)
        properties.SessionExpiryInterval = 3600 if name else 0
        self.connect("127.0.0.1", port, clean_start=not name, properties=properties)
        self.loop_start()

    def get_bodies(self, topic_suffix):
        return [body for topic, body in self.received if topic.endswith(topic_suffix)]

    def send(self, topic, body, retain=False, qos=1):
        """Publish `body`, as JSON unless it is bytes, and wait until that completes."""
        payload = body if isinstance(body, bytes) else json.dumps(body)
        self.publish(topic, payload, qos, retain).wait_for_publish(30)


class Broker(Process):
    """A persistent Mosquitto, with the extra configuration lines `settings`."""

    def __init__(self, stack, settings="allow_anonymous true", default_limits=False):
        port = find_free_port()
        directory = Path.cwd()
        lines = ["user root", "persistence true", f"persistence_location {directory}/", "set_tcp_nodelay true"]
        if not default_limits:
            lines.append("max_queued_messages 0")
        lines += [f"listener {port} 127.0.0.1", settings]
        Path("broker.conf").write_text("\n".join(lines) + "\n")
        self.url = f"mqtt://127.0.0.1:{port}"
        self.stack = stack
        super().__init__(stack, "mosquitto", "-c", directory / "broker.conf", port=port)

    def get_url(self, user):
        return self.url.replace("//", f"//{user}:{urllib.parse.quote(PASSWORD)}@") if user else self.url

    def connect_client(self, *patterns, user=None, name=""):
        """Return a client that has subscribed to `patterns`. With `name`, its session is persistent."""
        client = RecordingClient(self.port, patterns, user, name)
        self.stack.callback(client.loop_stop)
        self.stack.callback(client.disconnect)
        assert client.subscribed.wait(30)
        return client


class Camera:
    """A video that ffmpeg publishes in a loop to a mediamtx RTSP server."""

    def __init__(self, stack, video_path):
        port = find_free_port()
        # Each of the other protocols would listen on a fixed port.
        disabled = "".join(f"{protocol}: false\n" for protocol in ("rtmp", "hls", "webrtc", "srt"))
        Path("mediamtx.yml").write_text(
            f"rtspAddress: 127.0.0.1:{port}\nrtspTransports: [tcp]\n{disabled}paths:\n  all_others:\n"
        )
        self.stack = stack
        self.video_path = video_path
        self.url = f"rtsp://127.0.0.1:{port}/bed"
        self.server = Process(stack, "mediamtx", port=port)
        self.publish()

    def publish(self, video_path=None):
        """Start a new `publisher` process, and wait until the server has its stream."""
        publisher_count = self.server.output.count("is publishing")
        input_options = "-re", "-stream_loop", "-1", "-i", video_path or self.video_path
        output_options = "-c", "copy", "-rtsp_transport", "tcp", "-f", "rtsp", self.url
        self.publisher = Process(self.stack, "ffmpeg", "-nostdin", *input_options, *output_options)
        wait_until(lambda: self.server.output.count("is publishing") > publisher_count)


class WebhookServer:
    """Answers with each of `statuses` first, and then with `respond(body)`. `received` holds what got 200."""

    def __init__(self, stack, *statuses, respond=lambda body: 200):
        self.requests = []
        self.received = []
        statuses = list(statuses)

        class Handler(BaseHTTPRequestHandler):
            def do_POST(handler):
                body = json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))
                self.requests.append(body)
                status = statuses.pop(0) if statuses else respond(body)
                if status == 200:
                    self.received.append(body)
                with suppress(OSError):
                    handler.send_response(status)
                    handler.end_headers()

            def log_message(*_):
                pass

        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(server.shutdown)
        self.url = f"http://127.0.0.1:{server.server_port}/hooks/s3cret"


class NotifySocket:
    """The receiving end of systemd's NOTIFY_SOCKET."""

    def __init__(self, stack):
        self.address = f"@edgefer-test-{uuid.uuid4().hex}"
        self.socket = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self.socket.bind("\0" + self.address[1:])

    def receive_message(self, timeout_s=30):
        """Return the fields of the next notification, or None after `timeout_s`."""
        self.socket.settimeout(timeout_s)
        with suppress(socket.timeout):
            return dict(line.split("=", 1) for line in self.socket.recv(4096).decode().splitlines())
        return None


class Browser:
    """An HTTP client with cookies and CSRF tokens, which runs no scripts."""

    def __init__(self, port):
        self.base = f"http://127.0.0.1:{port}"
        self.opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor(CookieJar())
        )

    def open(self, path, form=None, **headers):
        """Return the status and text of a GET, or of a POST of `form`."""
        body = None if form is None else urllib.parse.urlencode(form).encode()
        try:
            response = self.opener.open(urllib.request.Request(self.base + path, body, headers), timeout=30)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.getcode(), response.read().decode(errors="replace")

    def submit(self, path, **form):
        token = re.search(r'name="csrf_token" value="(.*?)"', self.open("/sign-in")[1])[1]
        return self.open(path, {**form, "csrf_token": token})

    def get_alerts(self):
        return json.loads(self.open("/api/alerts")[1])


class Hub(Process):
    """A hub whose /healthz answers `health`, with `browser` signed in. `source` selects another release's code."""

    def __init__(self, stack, broker, *flags, db="hub.sqlite", user=None, source=None, health="ok\n"):
        from edgefer.hub.accounts import Accounts
        from edgefer.hub.db.connection import open_database

        environment = get_source_environment(source)
        if source:  # This process's code would migrate the database.
            command = [*EDGEFER, "hub", "--db", db, "--add-user", "nurse"]
            subprocess.run(command, input=PASSWORD.encode(), env={**os.environ, **environment}, check=True)
        else:
            self.database = open_database(db)
            stack.callback(self.database.dispose)
            if not Accounts(self.database).has_users():
                Accounts(self.database).set_password("nurse", PASSWORD)
        port = find_free_port()
        flags = "--mqtt", broker.get_url(user), "--db", db, "--port", port, *flags
        super().__init__(stack, *EDGEFER, "hub", *flags, port=port, **environment)
        self.browser = Browser(port)
        wait_until(lambda: self.browser.open("/healthz")[1] == health)
        self.browser.submit("/sign-in", name="nurse", password=PASSWORD)


def build_alert(robot, number, ago_s=0, **changes):
    """Return the fields of a distress alert with the ID `number`, raised `ago_s` ago."""
    at = datetime.fromtimestamp(time.time() - ago_s, timezone.utc).isoformat()
    identity = {"schema": 1, "robot": robot, "id": str(number), "alert_id": str(number), "event": "raised"}
    return {
        **identity,
        "kind": "distress",
        "camera": "main",
        "bed": "4",
        "text": "Distress.",
        "raised_at": at,
        "at": at,
        **changes,
    }


def build_status(robot, bed="4", state="watching"):
    """Return the fields of a status with one camera."""
    camera = {"camera": "main", "bed": bed, "state": state, "alerts": [], "fps": 30}
    return {"schema": 1, "robot": robot, "online": True, "cameras": [camera], "power_w": 5.5}


def build_summary(robot, number, ago_s=0, bed="4", **seconds):
    """Return the fields of a summary with the ID `number`. `seconds` holds the time in each state."""
    health = {"fps": 30, "power_w": 5.5, "temperature_c": 51, "labels": {"neutral": 50}}
    identity = {"schema": 1, "robot": robot, "id": str(number), "camera": "main", "bed": bed}
    return {**identity, "at": build_alert(robot, number, ago_s)["at"], "seconds": seconds or {"watching": 60}, **health}


WRITER_SCRIPT = """
import itertools, json, pathlib, sys, msgspec, threading
from edgefer.messaging.outbox import Outbox
from edgefer.messaging.schema import Alert
outbox = Outbox(pathlib.Path("outbox"), 1000)
stored = threading.Semaphore(0)
outbox.start({}, lambda alert: (print(alert.id, flush=True), stored.release()))
for number in itertools.count():
    outbox.add_alert(msgspec.convert({**json.loads(sys.argv[2]), "id": f"{sys.argv[1]}-{number}"}, Alert), ["alerts"])
    stored.acquire()
"""


def start_publisher(stack, **tables):
    """A robot's delivery side without cameras, in this process. `logged` lists the alerts that it has stored."""
    settings = msgspec.convert({"robot": "r", "state_folder": ".", "cameras": [{"source": "0"}], **tables}, Settings)
    publisher = Publisher(settings)
    publisher.is_clock_synchronised = lambda: True
    publisher.logged = []
    publisher.contexts = ContextStore(settings)
    publisher.contexts.reload()
    publisher.receiver = ContextReceiver(publisher.contexts, publisher.mqtt, settings.robot)
    publisher.open_outbox(stack, is_live=True)
    publisher.start(stack, publisher.receiver, publisher.logged.append)
    stack.enter_context(closing(publisher.receiver)).start()
    return publisher


def raise_alerts(publisher, count, start=0, **changes):
    """Add `count` alerts to `publisher`, with consecutive IDs from `start`."""
    for number in range(start, start + count):
        publisher.add_alert(msgspec.convert(build_alert("r", number, **changes), Alert))


def kill_writers(count):
    """Kill `count` outbox writers in turn. Return the IDs that they reported as stored, and those in the outbox."""
    rng = random.Random(0)
    stored = []
    for run_index in range(count):
        command = [
            sys.executable,
            "-c",
            WRITER_SCRIPT,
            str(run_index),
            json.dumps(build_alert("r", 0, event="cleared")),
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as writer:
            stored += [writer.stdout.readline().strip() for _ in range(rng.randrange(1, 30))]
            writer.kill()
            stored += [line.strip() for line in writer.stdout if line.endswith("\n")]
    with closing(Outbox(Path("outbox"), 1000)) as outbox:
        return stored, [message.content.id for message in outbox.get_unsent("alerts")]


def write_bed_video(path, face_s, empty_s):
    """A small video with a moving background, in which a face is in view for the last `face_s` of each loop."""
    rng = np.random.default_rng(0)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 10, (160, 120))
    faces = [
        render_scene(astronaut.load_portrait_bgr(), (80 + offset, 60, 50, 0), size=(160, 120)) for offset in (0, 2)
    ]
    for index in range(round(10 * (face_s + empty_s))):
        frame = cv2.resize(rng.integers(100, 200, (6, 8, 3), np.uint8), (160, 120))
        if index >= 10 * empty_s:
            frame[15:105, 40:120] = faces[index % 2][15:105, 40:120]
        writer.write(frame)
    writer.release()


class Robot(Process):
    """A complete service. Its `video` raises face_lost once ("empty"), every 2 s ("intermittent") or never ("face")."""

    VIDEOS: ClassVar = {"empty": (0, 1), "intermittent": (0.8, 1.2), "face": (1, 0)}

    def __init__(self, stack, broker, *flags, name="r", video="empty", directory=None, user=None, source=None):
        self.name = name
        self.directory = Path(directory or name).absolute()
        self.directory.mkdir(exist_ok=True)
        self.config = self.directory / "edgefer.toml"
        self.outbox_path = self.directory / f"{name}.outbox.sqlite"
        self.set_video(video)
        text = f'robot = "{name}"\nstate_folder = "."\n[[cameras]]\nsource = "0"\nbed = 4\n'
        text += "[alerts]\nface_lost_s = 0.2\nclear_s = 0.2\ncooldown_s = 0.1\n"
        if broker:
            text += f'[mqtt]\nurl = "{broker.get_url(user)}"\n'
        self.config.write_text(text)
        flags = "--config", self.config, "--input", self.directory / "video.avi", "--loop", *flags
        super().__init__(stack, *EDGEFER, "run", *flags, **get_source_environment(source))

    def set_video(self, video):
        """Replace the input video, from the next start."""
        write_bed_video(self.directory / "video.avi", *self.VIDEOS[video])

    def set_context(self, *flags):
        command = [*EDGEFER, "service", "context", "--config", self.config, *flags]
        subprocess.run(command, env=self.environment, check=True, capture_output=True)

    def get_logged_ids(self, event="raised"):
        """Return the start of the alert_id of each logged `event`."""
        return re.findall(rf": {event}: .* \(alert (\w+)\)\n", self.output)


def create_secure_broker(stack, acl_text, *users, settings=""):
    """Return a broker with default limits and the access list `acl_text`, where `users` have `PASSWORD`."""
    Path("passwords").write_text("".join(f"{user}:{PASSWORD}\n" for user in users))
    subprocess.run(["mosquitto_passwd", "-U", "passwords"], check=True, capture_output=True)
    Path("acl").write_text(acl_text)
    return Broker(stack, f"password_file passwords\nacl_file acl\n{settings}", default_limits=True)
