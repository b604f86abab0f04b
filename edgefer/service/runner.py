"""`run_service`: the ward monitor, with each camera's loop on its own thread under one supervisor."""

from __future__ import annotations

import logging
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from edgefer.capture.base import Source
from edgefer.capture.factory import open_camera_source
from edgefer.errors import InputError
from edgefer.pipeline.config import AnalyzerConfig, RunConfig
from edgefer.pipeline.factory import open_analyzer, open_input_source, open_power_meter
from edgefer.pipeline.jobs import Job, JobRunner
from edgefer.pipeline.outputs import OutputFiles
from edgefer.pipeline.runner import RunResult, run_and_report
from edgefer.service.config import Camera, Models, Settings
from edgefer.service.memory_lock import lock_memory
from edgefer.service.options import ServiceOptions
from edgefer.service.overrides import resolve_settings
from edgefer.service.plans import build_missing_plans
from edgefer.service.supervisor import TICK_S, Supervisor
from edgefer.service.systemd import restart_backoff
from edgefer.utils.extras import require_extra
from edgefer.utils.files import read_secret
from edgefer.utils.urls import parse_listen_address

logger = logging.getLogger(__name__)

WEB_THREAD_COUNT = 4


def run_service(options: ServiceOptions, config: RunConfig | None = None) -> RunResult:
    """Monitor the cameras and deliver their alerts, until the sources end or the run is stopped.

    `options` names the settings file. `config` adds outputs, and its sources and models override the file's.
    A live source that fails is reconnected. Any other failure raises `EdgeferError`.
    """
    config = config or RunConfig()
    started_at = config.started_at or time.perf_counter()
    with restart_backoff(), ExitStack() as stack:
        settings = resolve_settings(options, config)
        logger.debug("Robot %s stores its outbox in %s", settings.robot, settings.get_state_path("outbox.sqlite"))
        build_missing_plans(settings.models)
        supervisor = Supervisor(settings)
        jobs = create_jobs(settings, config, supervisor, stack)
        output_files = OutputFiles(config.outputs, [job.reader.source for job in jobs], is_concurrent=True)
        input_paths = [*config.inputs, options.settings_path] if options.settings_path else config.inputs
        output_files.reserve_paths(stack, input_paths)
        power_meter = stack.enter_context(open_power_meter(settings.power_sensor, jobs[0].analyzer))
        if settings.serve.address:
            start_live_page(settings, supervisor, jobs, stack)
        lock_memory()
        supervisor.start(stack, power_meter, is_bed_from_flag=bool(options.beds))
        if not supervisor.publisher.alert_queues:
            logger.warning("No broker or webhook is configured, so alerts go only to this log.")
        runner = JobRunner(config, jobs, output_files, power_meter)
        result = run_and_report(runner, partial(supervise_jobs, runner, supervisor), started_at, stack)
    if unsent_count := supervisor.publisher.count_unsent():
        outbox_path = settings.get_state_path("outbox.sqlite")
        logger.warning("%d undelivered alerts are queued in %s for the next run.", unsent_count, outbox_path)
    return result


def create_jobs(settings: Settings, config: RunConfig, supervisor: Supervisor, stack: ExitStack) -> list[Job]:
    """Return one job per camera, each added to `supervisor`. Their analyzers stay open until `stack` closes.

    This performs every validation that needs no camera, port or outbox, and raises `EdgeferError` if one fails.
    """
    camera_count = len(settings.cameras)
    if camera_count > 1 and config.outputs.show_window:
        raise InputError(f"--show supports one camera, got {camera_count}. Select it with --camera, or use --serve.")
    # A status line in the journal would be a record of the patient's expressions.
    allows_status_line = sys.stderr.isatty() and camera_count == 1
    needs_pixels = config.outputs.needs_pixels or bool(settings.serve.address)
    jobs = []
    for camera in settings.cameras:
        analyzer = stack.enter_context(open_analyzer(build_analyzer_config(settings.models)))
        settings.alerts.check_labels(analyzer.labels)
        source = open_source(camera, config, needs_colour=analyzer.needs_colour or needs_pixels)
        reader = supervisor.add_reader(camera.name, source)
        job = Job(
            name=camera.name,
            analyzer=analyzer,
            reader=reader,
            extra_sinks=[reader.monitor],
            allows_status_line=allows_status_line,
        )
        jobs.append(job)
    if settings.serve.address:
        with require_extra("serve", "The live page"):
            from edgefer.service.web.app import read_token
        read_token(settings.serve)
    return jobs


def build_analyzer_config(models: Models) -> AnalyzerConfig:
    """Convert the settings' `[models]` table."""
    return AnalyzerConfig(
        engine=models.engine,
        finder=models.finder,
        follower=models.follower,
        checker=models.checker,
        threads=models.threads,
        min_face_px=models.min_face,
        provider=models.provider,
        allow_cpu_fallback=models.allow_cpu_fallback,
    )


def open_source(camera: Camera, config: RunConfig, needs_colour: bool) -> Source:
    """Return the source of `camera`: a video file if `config` has inputs, and otherwise a live camera."""
    if not config.inputs:
        address = camera.source or read_secret(camera.source_file or "")
        return open_camera_source(address, camera.size, needs_colour)
    source = open_input_source(Path(camera.source or ""), config.loop, needs_colour)
    if source.is_image_set:
        raise InputError(f"Alerts require a camera or a video, got {source.name}. Omit the ward flags to read images.")
    return source


def start_live_page(settings: Settings, supervisor: Supervisor, jobs: list[Job], stack: ExitStack) -> None:
    """Serve the live page, with one view per job, until `stack` closes."""
    from edgefer.service.web.app import create_live_app
    from edgefer.service.web.view import LiveView
    from edgefer.web.server import serve_app

    views = [LiveView(reader.monitor, job.analyzer.labels) for reader, job in zip(supervisor.readers, jobs)]
    host, port = parse_listen_address(settings.serve.address or "")
    stack.enter_context(serve_app(create_live_app(settings.serve, supervisor, views), host, port, WEB_THREAD_COUNT))
    access_note = "" if settings.serve.token_file else " for this user only; --token-file allows others"
    logger.info("The live page is at http://%s:%d/%s", host, port, access_note)


def supervise_jobs(runner: JobRunner, supervisor: Supervisor) -> None:
    """Run the jobs concurrently, and tick `supervisor` on this thread until they end."""
    is_live = runner.jobs[0].reader.source.live

    def tick_supervisor() -> None:
        supervisor.tick()
        # A paused or disconnected camera yields no frame whose timestamp could end the run.
        if is_live and time.monotonic() - supervisor.started_at > runner.config.duration_s:
            runner.stop()

    try:
        # Each reader handles its camera's errors. Any other error propagates, so that systemd restarts the process.
        runner.run_concurrently(TICK_S, tick_supervisor)
    finally:
        supervisor.tick()
