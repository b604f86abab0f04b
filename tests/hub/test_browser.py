"""The hub's pages and a robot's live page, in Chromium."""

import re

import pytest

from edgefer.utils.concurrency import BackgroundLoop
from support.helpers import EDGEFER
from support.servers import PASSWORD, Hub, Process, build_alert, build_status, find_free_port, wait_until

pytestmark = pytest.mark.workstation

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

DESKTOP_VIEWPORT = {"width": 1366, "height": 768}
TABLET_VIEWPORT = {"width": 768, "height": 1024}
LOCAL_URL_PATTERN = r"(blob:)?http://127\.0\.0\.1|data:"
# On a loaded machine, a slow response would otherwise count as a lost connection, and play the alarm.
LONG_TIMEOUTS_SCRIPT = """
const createTimeout = AbortSignal.timeout.bind(AbortSignal);
AbortSignal.timeout = (timeoutMs) => createTimeout(10 * timeoutMs);
"""


@pytest.fixture(scope="module")
def chromium(find_program):
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=find_program("chromium"))


@pytest.fixture
def page(chromium):
    """A browser tab that fails the test on any script error or external request."""
    script_errors = []
    requested_urls = []
    with chromium.new_context(viewport=DESKTOP_VIEWPORT) as context:
        new_page = context.new_page()
        new_page.add_init_script(LONG_TIMEOUTS_SCRIPT)
        new_page.on("pageerror", lambda error: script_errors.append(error))
        new_page.on("request", lambda request: requested_urls.append(request.url))
        yield new_page
    assert script_errors == []
    assert [url for url in requested_urls if not re.match(LOCAL_URL_PATTERN, url)] == []


def sign_in(page, port, name, password):
    page.goto(f"http://127.0.0.1:{port}/")
    page.get_by_label("Name").fill(name)
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Sign in").click()


# Counts tones in the current document, and lets a test skip the interval between alarms.
TONE_COUNTER_SCRIPT = """
window.toneCount = 0;
window.clockOffsetMs = 0;
const start = OscillatorNode.prototype.start;
OscillatorNode.prototype.start = function (...times) {
  if (this.context.state === "running") window.toneCount++;
  start.apply(this, times);
};
const now = performance.now.bind(performance);
performance.now = () => now() + window.clockOffsetMs;
"""


def expect_alarm(page):
    page.evaluate("window.toneCount = 0; window.clockOffsetMs += 6000")
    wait_until(lambda: page.evaluate("window.toneCount"))


def expect_no_alarm(page):
    page.evaluate("window.toneCount = 0; window.clockOffsetMs += 6000")
    page.wait_for_timeout(1200)
    assert page.evaluate("window.toneCount") == 0


@pytest.fixture
def hub(stack, broker, page):
    """A hub, with `page` signed in to it."""
    new_hub = Hub(stack, broker)
    page.add_init_script(TONE_COUNTER_SCRIPT)
    sign_in(page, new_hub.port, "nurse", PASSWORD)
    expect(page.get_by_text("No open alerts")).to_be_visible()
    return new_hub


@pytest.fixture
def robot(stack, broker, hub):
    """A client that repeats the status of robot "r", so that a slow test does not raise `robot_silent`."""
    client = broker.connect_client()
    stack.enter_context(BackgroundLoop("status", lambda: client.send("edgefer/r/status", build_status("r")), 2))
    return client


def test_alerts_are_displayed_sounded_and_acknowledged(hub, robot, page):
    robot.send("edgefer/r/alerts", build_alert("r", 1, ago_s=7300))
    expect(page.locator(".alert")).to_contain_text("Bed 4: Distress, 2 h ago")
    wait_until(lambda: page.evaluate("window.toneCount"))
    page.get_by_label("Note").fill("Turned")
    robot.send("edgefer/r/alerts", build_alert("r", 2, bed="5", face="other", expressions={"sad": 0.8}, duration_s=4))
    expect(page.locator(".alert")).to_have_count(2)
    expect(page.locator(".alert").first).to_contain_text("Bed 5: Distress (not the patient's face)")
    expect(page.locator(".alert").first).to_contain_text("sad 80%, for 4 s")
    page.keyboard.type(" over\n")
    expect(page.locator(".alert.open")).to_have_count(1)
    assert hub.browser.get_alerts()[1]["note"] == "Turned over"
    expect(page.locator(".tile")).to_contain_text("Face in view")
    for size in (DESKTOP_VIEWPORT, TABLET_VIEWPORT):
        page.set_viewport_size(size)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]


def test_every_page_displays_and_sounds_alerts_without_replacing_the_document(hub, robot, page):
    page.evaluate("window.isFirstDocument = true")  # Browsers may mute a new one.
    page.locator(".tile").click()
    expect(page.get_by_role("heading", name="Bed 4")).to_be_visible()
    expect_no_alarm(page)
    robot.send("edgefer/r/alerts", build_alert("r", 1))
    expect(page.locator("#banner")).to_contain_text("Bed 4: Distress")
    navigations = [
        (page.get_by_role("button", name="Show").click, "History"),
        (page.get_by_role("link", name="Fleet").click, "Fleet"),
        (page.go_back, "History"),
        (page.locator("#banner a").click, "Ward"),
    ]
    for navigate, title in navigations:
        navigate()
        expect(page).to_have_title(f"(1) {title}")
        expect(page.locator("#banner")).to_be_in_viewport()
        expect_alarm(page)
    assert page.evaluate("window.isFirstDocument")
    for path in ("/history", "/fleet", "/history?day=never", "/missing"):
        page.goto(f"http://127.0.0.1:{hub.port}{path}")
        expect(page.locator("#banner")).to_contain_text("Bed 4: Distress")


def test_muted_page_prompts_for_a_user_gesture(broker, hub, page):
    # Playwright's own calls count as gestures, so the autoplay policy is simulated until the first click.
    page.add_init_script("""
        const resume = AudioContext.prototype.resume;
        let hasGesture = false;
        addEventListener("click", () => (hasGesture = true), { capture: true });
        AudioContext.prototype.resume = function () { return hasGesture ? resume.call(this) : new Promise(() => {}); };
        window.AudioContext = class extends AudioContext { constructor() { super(); this.suspend(); } };
    """)
    broker.connect_client().send("edgefer/r/alerts", build_alert("r", 1))
    page.goto(f"http://127.0.0.1:{hub.port}/fleet")
    expect(page.locator("#muted")).to_be_visible()
    page.get_by_role("heading", name="Fleet").click()
    expect(page.locator("#muted")).to_be_hidden()
    expect_alarm(page)


def test_acknowledged_alert_stays_listed_and_reminds_until_it_clears(broker, hub, page, edgefer):
    from edgefer.hub.db.schema import alerts

    robot = broker.connect_client()
    robot.send("edgefer/r/alerts", build_alert("r", 1, ago_s=600))
    page.get_by_role("button", name="Acknowledge").click()
    expect(page.locator(".alert")).to_contain_text(re.compile(r"10 min so far\s+Acknowledged by nurse"))
    expect(page.get_by_text("No open alerts")).to_be_hidden()
    expect(page.locator("#banner")).to_contain_text("still going on")
    expect_no_alarm(page)

    with hub.database.begin() as connection:
        connection.execute(alerts.update().values(last_acknowledged_at=alerts.c.last_acknowledged_at - 301))
    expect(page.locator(".alert")).to_contain_text("Reminder")
    expect_alarm(page)
    page.get_by_role("button", name="Checked again").click()
    expect(page.locator(".alert")).not_to_contain_text("Reminder")
    expect_no_alarm(page)
    robot.send("edgefer/r/alerts", build_alert("r", 1, id="end", event="cleared"))
    expect(page.get_by_text("No open alerts")).to_be_visible()

    robot.send("edgefer/r/alerts", build_alert("r", 2))  # A retired robot never sends the `cleared` message.
    page.get_by_role("button", name="Acknowledge").click()
    expect(page.locator(".alert.ongoing")).to_be_visible()
    edgefer.assert_success("hub", "--remove-robot", "r")
    expect(page.get_by_text("No open alerts")).to_be_visible()


def test_alarm_plays_for_an_expired_session_but_not_after_sign_out(hub, page):
    from edgefer.hub.db.schema import sessions

    page.get_by_role("link", name="History").click()
    expect(page).to_have_title("History")
    with hub.database.begin() as connection:
        connection.execute(sessions.update().values(used_at=0))
    expect(page.locator("#signed-out")).to_be_visible()
    expect_alarm(page)
    page.reload()
    page.get_by_label("Name").click()
    expect(page.locator("#signed-out")).to_be_visible()
    expect_alarm(page)
    sign_in(page, hub.port, "nurse", PASSWORD)
    expect(page.get_by_text("No open alerts")).to_be_visible()
    expect(page.locator("#signed-out")).to_be_hidden()

    page.locator("summary").click()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_text("No alerts show or sound")).to_be_visible()
    expect_no_alarm(page)
    expect(page.locator("#signed-out")).to_be_hidden()


def test_alarm_plays_when_the_broker_or_hub_is_unreachable(broker, hub, page):
    page.get_by_role("link", name="History").click()
    expect(page).to_have_title("History")
    broker.stop()
    expect(page.get_by_text("New alerts cannot reach this page")).to_be_visible()
    expect_alarm(page)
    hub.kill()
    expect(page.get_by_text("This page has lost the hub")).to_be_visible()
    page.get_by_role("link", name="Fleet").click()  # The browser's own error page would play no alarm.
    expect(page.get_by_text("That page did not load")).to_be_visible()
    expect_alarm(page)
    hub.start()
    expect(page.get_by_text("This page has lost the hub")).to_be_hidden()


def test_demo_displays_every_robot_and_a_camera_alert(stack, find_program, page):
    find_program("mosquitto")
    port = find_free_port()
    demo = Process(stack, *EDGEFER, "hub", "--demo", "--port", port, port=port)
    stack.callback(demo.stop)
    password = re.search(r"password (\S+)", demo.output)[1]
    sign_in(page, port, "demo", password)
    expect(page.locator(".tile .state")).to_have_text(["Face in view", "Face in view", "Camera down"])
    expect(page.locator(".alert")).to_contain_text("Bed 3: Camera down")


def test_live_page_displays_frames_and_reports_a_lost_connection(stack, video_path, page):
    port = find_free_port()
    robot = Process(stack, *EDGEFER, "run", "--input", video_path, "--loop", "--serve", port, port=port)
    page.goto(f"http://127.0.0.1:{port}/")
    expect(page.locator(".state")).to_have_text("Face in view")
    expect(page.locator(".live-image")).to_have_js_property("naturalWidth", 640)
    expect(page.locator("circle").first).to_be_attached()
    robot.kill()
    expect(page.get_by_text("This page has lost the robot")).to_be_visible()
