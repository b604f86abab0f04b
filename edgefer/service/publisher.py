"""Publishing alerts, summaries and the status to the broker and the webhook."""

from __future__ import annotations

from contextlib import ExitStack, closing, suppress
from datetime import timedelta
from functools import partial
from typing import Any, Callable

import msgspec
from msgspec.structs import replace

from edgefer.messaging.delivery_worker import DeliveryWorker, UnreachableError
from edgefer.messaging.mqtt import IncomingMessage, MqttClient
from edgefer.messaging.outbox import Outbox
from edgefer.messaging.outbox_file import ALERT_QUEUE, SUMMARY_QUEUE, WEBHOOK_QUEUE, OutboxLockedError, OutboxMessage
from edgefer.messaging.schema import Alert, Receipt, Status, Summary, build_topic, sanitize_text
from edgefer.messaging.webhook import WebhookClient
from edgefer.messaging.wire import decode_message, encode_fallback_alert
from edgefer.service import clock
from edgefer.service.config import Settings
from edgefer.service.context_receiver import ContextReceiver
from edgefer.service.presence import SHUTDOWN_TIMEOUT_S, Presence, compute_instance
from edgefer.utils.files import read_secret

DAY_S = 86_400
CONFIRMATION_TIMEOUT_S = 30
REPLAY_SUBJECT = "replay"


class Publisher:
    """`add_alert`, `add_summary` and `publish_status` never wait for the disk or the network."""

    def __init__(self, settings: Settings) -> None:
        """Validate `settings`. Nothing is opened until `open_outbox`."""
        self.robot = settings.robot or ""
        webhook_url = read_secret(settings.webhook.url_file) if settings.webhook.url_file else settings.webhook.url
        self.webhook = WebhookClient(webhook_url) if webhook_url else None
        self.mqtt = MqttClient(settings.mqtt) if settings.mqtt.url else None
        routes = {ALERT_QUEUE: self.mqtt, WEBHOOK_QUEUE: self.webhook}
        self.alert_queues = [queue for queue, client in routes.items() if client]
        self.is_clock_synchronised: Callable[[], bool] = lambda: False
        self._settings = settings
        self._retention_s = settings.keep_alerts_days * DAY_S
        self.outbox = Outbox(None, self._retention_s)
        self._workers: dict[str, DeliveryWorker[OutboxMessage]] = {}
        self._presence: Presence | None = None
        self._instance: str | None = None

    def open_outbox(self, stack: ExitStack, is_live: bool) -> None:
        """Load the outbox. Without a broker or webhook, only a live source's open alerts are stored."""
        if self.alert_queues:
            path = self._settings.get_state_path("outbox.sqlite")
            self.outbox = Outbox(path, self._retention_s)
            self._instance = compute_instance(self.outbox.instance_token, path)
        elif is_live:
            with suppress(OutboxLockedError):  # Runs that only log may share a name.
                self.outbox = Outbox(self._settings.get_state_path("open_alerts.sqlite"), self._retention_s)
        stack.callback(self.outbox.close)

    def start(self, stack: ExitStack, contexts: ContextReceiver, on_stored: Callable[[Alert], None]) -> None:
        """Start delivering. `on_stored` gets each alert once it is on disk, or once that write has failed."""
        senders: dict[str, Callable[[OutboxMessage, bool], None]] = {}
        if self.webhook:
            senders[WEBHOOK_QUEUE] = partial(self._post_alert, self.webhook)
        if self.mqtt:
            senders[ALERT_QUEUE] = partial(self._publish_alert, self.mqtt)
            senders[SUMMARY_QUEUE] = partial(self._publish_summary, self.mqtt)
            senders[REPLAY_SUBJECT] = partial(self._replay_alert, self.mqtt)
        for name, send in senders.items():
            self._workers[name] = stack.enter_context(closing(DeliveryWorker(name, send)))
        self.outbox.start(self._workers, on_stored)
        if self.mqtt:
            self._connect(self.mqtt, stack, contexts)
        queues = [queue for queue in senders if queue != REPLAY_SUBJECT]
        stack.callback(self.outbox.count_unsent, queues, SHUTDOWN_TIMEOUT_S)

    def add_alert(self, alert: Alert) -> None:
        """Queue `alert` for the broker and the webhook."""
        alert = replace(alert, text=sanitize_text(alert.text), clock_synchronised=self.is_clock_synchronised())
        self.outbox.add_alert(alert, self.alert_queues)

    def add_summary(self, summary: Summary) -> None:
        """Queue `summary`, if there is a broker."""
        if self.mqtt:
            self.outbox.add_summary(replace(summary, clock_synchronised=self.is_clock_synchronised()))

    def add_delivery_fields(self, status: Status) -> Status:
        """Return `status` with the outbox's numbers and open alerts."""
        progress = self.outbox.get_progress()
        open_alerts = [self._timestamp_message(message) for message in self.outbox.get_open_alerts()]
        return replace(
            status,
            instance=self._instance,
            unsent=self.count_unsent(),
            open_alerts=open_alerts,
            outbox_id=progress.outbox_id if self.mqtt else None,
            last_sequence=progress.last_sequence,
            last_id=progress.last_id,
            confirmed_sequence=progress.confirmed_sequence,
        )

    def publish_status(self, status: Status) -> None:
        """Publish `status` in the background, if there is a broker."""
        if self._presence:
            self._presence.set_status(status)

    def count_unsent(self) -> int:
        """Return the number of alert messages that the broker or the webhook has not yet accepted."""
        return self.outbox.count_unsent(self.alert_queues)

    @property
    def sent_bytes(self) -> int:
        return sum(client.sent_bytes for client in (self.mqtt, self.webhook) if client)

    def get_errors(self) -> list[str]:
        """Return each reason why an alert may not reach a person."""
        errors: list[str | None] = [*self.outbox.get_errors()] if self.alert_queues else []
        errors += [worker.get_error() for name, worker in self._workers.items() if name != SUMMARY_QUEUE]
        if self.mqtt and self._presence:
            errors += [self.mqtt.get_error(), *self._presence.get_errors()]
            progress = self.outbox.get_progress()
            if progress.confirmed_sequence is not None and progress.unconfirmed_s > CONFIRMATION_TIMEOUT_S:
                errors.append("The hub has not confirmed the latest alerts. They are kept for it. Check the hub.")
        return list(dict.fromkeys(error for error in errors if error))

    def get_warnings(self) -> list[str]:
        """Return conditions that are logged but may be intended: the site may have no hub, or only log its alerts."""
        if not self.alert_queues:
            return self.outbox.get_errors()
        progress = self.outbox.get_progress()
        if self.mqtt and progress.confirmed_sequence is None and progress.unconfirmed_s > CONFIRMATION_TIMEOUT_S:
            return ["No hub has confirmed an alert. If this site has one, check it and the broker's access list."]
        return []

    def _connect(self, client: MqttClient, stack: ExitStack, contexts: ContextReceiver) -> None:
        presence = self._presence = Presence(client, self.robot, self._instance or "")

        def handle_connect(session_present: bool) -> None:
            contexts.handle_connect(session_present)  # This also subscribes to receipts.
            presence.handle_connect()

        def handle_message(message: IncomingMessage) -> None:
            if message.topic == contexts.topic:
                contexts.handle_message(message)
                return
            message.acknowledge()
            if message.topic == build_topic(self.robot, "receipt"):
                self._handle_receipt(message)
            else:
                presence.handle_message(message)

        client.on_connect = handle_connect
        client.on_message = handle_message
        # With the instance in the client ID, two robots that have one name do not disconnect each other.
        client.start(f"edgefer-robot-{self.robot}-{self._instance}", presence.will)
        stack.callback(client.close)
        stack.callback(presence.close)

    def _handle_receipt(self, message: IncomingMessage) -> None:
        with suppress(ValueError):
            for missing in self.outbox.apply_receipt(decode_message(message.payload, Receipt)):
                self._workers[REPLAY_SUBJECT].submit(missing)

    def _timestamp_message(self, message: OutboxMessage) -> Any:
        """Return the content with `at` set to the current time less its age, which a late clock step cannot skew."""
        content = message.content
        age_s = message.age_s
        if age_s is None:
            return content
        at = clock.get_utc_now() - timedelta(seconds=age_s)
        content = replace(content, at=at, age_s=round(age_s, 3), clock_synchronised=self.is_clock_synchronised())
        return replace(content, raised_at=at) if isinstance(content, Alert) and content.event == "raised" else content

    def _get_numbered_fields(self, message: OutboxMessage) -> dict[str, Any]:
        position = self.outbox.get_position(message)
        return {**msgspec.to_builtins(self._timestamp_message(message)), **msgspec.to_builtins(position)}

    def _post_alert(self, webhook: WebhookClient, message: OutboxMessage, is_retry: bool) -> None:
        webhook.post(msgspec.json.encode(self._timestamp_message(message)), is_retry)
        self.outbox.mark_sent(message)

    def _publish_to_subscriber(self, client: MqttClient, subject: str, payload: bytes) -> None:
        message_topic = build_topic(self.robot, subject)
        if not client.publish(message_topic, payload):
            raise UnreachableError(f"{message_topic} has no subscriber, so its messages stay queued. Start the hub.")

    def _publish_alert(self, client: MqttClient, message: OutboxMessage, _: bool) -> None:
        client.wait_until_connected()  # First, so that `age_s` is current.
        fields = self._get_numbered_fields(message)
        self._publish_to_subscriber(client, "alerts", msgspec.json.encode(fields))
        if fallback := encode_fallback_alert(fields):
            self._publish_to_subscriber(client, "alerts", fallback)
        self.outbox.mark_sent(message)

    def _publish_summary(self, client: MqttClient, message: OutboxMessage, _: bool) -> None:
        client.wait_until_connected()
        self._publish_to_subscriber(client, "summary", msgspec.json.encode(self._timestamp_message(message)))
        self.outbox.mark_sent(message)

    def _replay_alert(self, client: MqttClient, message: OutboxMessage, _: bool) -> None:
        """Publish on a topic of its own, so that other subscribers to `alerts` get no old alerts."""
        client.wait_until_connected()
        fields = self._get_numbered_fields(message)
        client.publish(
            build_topic(self.robot, REPLAY_SUBJECT), encode_fallback_alert(fields) or msgspec.json.encode(fields)
        )
