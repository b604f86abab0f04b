"""Building the service's TensorRT plans before it reports readiness."""

from __future__ import annotations

import logging

from edgefer.engines.tensorrt.plan_cache import resolve_model
from edgefer.service.config import Models
from edgefer.service.systemd import notify_systemd

logger = logging.getLogger(__name__)

# Each progress report grants this long. It also covers loading the plan after the last report.
TIMEOUT_EXTENSION_US = 180_000_000


def build_missing_plans(models: Models) -> None:
    """Build each bundled plan that `models` names, extending systemd's start timeout while that runs.

    systemd starts the watchdog only at READY=1, which comes later.
    """

    def report_progress(message: str) -> None:
        notify_systemd(EXTEND_TIMEOUT_USEC=TIMEOUT_EXTENSION_US, STATUS=message)
        logger.info(message)

    for model in filter(None, (models.engine, models.finder, models.follower, models.checker)):
        resolve_model(model, report_progress)
