"""`edgefer hub`."""

from __future__ import annotations

import argparse
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from edgefer.cli.arguments import UsageError, parse_positive_int, parse_positive_number
from edgefer.errors import InputError
from edgefer.utils.extras import require_extra

if TYPE_CHECKING:
    from edgefer.hub.config import HubConfig

HELP = "show every robot's alerts and history on one page"
DEFAULT_DATABASE = "hub.sqlite"
SIGNAL_POLL_INTERVAL_S = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    parser.add_argument(
        "--db", metavar="PATH|URL", help=f"SQLite file or postgresql://USER@HOST/NAME (default: {DEFAULT_DATABASE})"
    )
    parser.add_argument("--port", type=parse_positive_int, default=8000, metavar="N", help="HTTP port (default: 8000)")
    parser.add_argument("--host", default="127.0.0.1", metavar="ADDRESS", help="listening address (default: loopback)")
    parser.add_argument("--public-url", metavar="URL", help="URL at which a reverse proxy publishes the hub")
    parser.add_argument("--keep-days", type=parse_positive_number, metavar="N", help="history retention (default: 30)")
    parser.add_argument(
        "--demo", type=Path, nargs="*", metavar="VIDEO", help="also run a broker, and a robot on each video"
    )

    broker = parser.add_argument_group("broker")
    broker.add_argument("--mqtt", metavar="URL", help="mqtt://HOST:PORT or mqtts://HOST:PORT")
    broker.add_argument("--username", help="user name at the broker")
    broker.add_argument("--password-file", metavar="FILE", help="file that contains that user's password")
    broker.add_argument("--ca-file", metavar="FILE", help="CA certificate that verifies the broker")
    broker.add_argument("--cert-file", metavar="FILE", help="client certificate")
    broker.add_argument("--key-file", metavar="FILE", help="private key of the client certificate")
    broker.add_argument("--share-as", metavar="NAME", help="share the load with other hubs, each with a unique NAME")

    escalation = parser.add_argument_group("escalation")
    escalation.add_argument("--webhook", metavar="URL", help="post each alert that stays unacknowledged to URL")
    escalation.add_argument("--webhook-file", metavar="FILE", help="file that contains the webhook URL")
    escalation.add_argument(
        "--escalate-after", type=parse_positive_number, metavar="S", help="delay before posting (default: 120)"
    )
    escalation.add_argument(
        "--remind-after",
        type=parse_positive_number,
        metavar="S",
        help="delay before an acknowledged alert that is still active sounds again (default: 300)",
    )

    admin_group = parser.add_argument_group("administration (does not start the hub)")
    admin = admin_group.add_mutually_exclusive_group()
    admin.add_argument(
        "--add-user", metavar="NAME", help="create an account or change its password, read from a prompt or stdin"
    )
    admin.add_argument("--remove-user", metavar="NAME", help="delete an account")
    admin.add_argument("--remove-robot", metavar="NAME", help="remove a robot from the dashboard, keeping its history")
    admin.add_argument("--backup", type=Path, metavar="FILE", help="back up the database; safe while the hub runs")
    admin.add_argument("--restore", type=Path, metavar="FILE", help="restore the database from a backup")
    admin_group.add_argument("--overwrite", action="store_true", help="replace an existing backup or database")


def read_new_password() -> str:
    """Prompt twice on a terminal, or else read one line of stdin. Raise `InputError` if the entries differ."""
    from getpass import getpass

    if not sys.stdin.isatty():
        return sys.stdin.readline().rstrip("\r\n")
    password = getpass()
    if getpass("Repeat password: ") != password:
        raise InputError("The passwords do not match. Try again.")
    return password


def run_admin_command(args: argparse.Namespace) -> None:
    """Run the administration flag that is set in `args`."""
    with require_extra("hub", "The hub"):
        from edgefer.hub import admin
        from edgefer.hub.db.backup import back_up_database, restore_database

    address = args.db or DEFAULT_DATABASE
    if args.backup:
        alert_count = back_up_database(address, args.backup, args.overwrite)
        print(f"Backed up {alert_count} alerts to {args.backup}.")
    elif args.restore:
        alert_count = restore_database(args.restore, address, args.overwrite)
        print(f"Restored {alert_count} alerts from {args.restore}.")
    elif args.add_user:
        admin.add_user(address, args.add_user, read_new_password())
        print(f"{args.add_user} can sign in.")
    elif args.remove_user:
        admin.remove_user(address, args.remove_user)
        print("Removed.")
    else:
        admin.remove_robot(address, args.remove_robot)
        print("Removed.")


def build_config(args: argparse.Namespace, broker_url: str, database_address: str) -> HubConfig:
    """Return the configuration for `args`, with the specified broker and database."""
    from edgefer.hub.config import HubConfig
    from edgefer.messaging.config import BrokerConfig
    from edgefer.utils.files import read_secret
    from edgefer.utils.urls import parse_listen_address

    broker = BrokerConfig(
        url=broker_url,
        username=args.username,
        password_file=args.password_file,
        ca_file=args.ca_file,
        cert_file=args.cert_file,
        key_file=args.key_file,
    )
    host, port = parse_listen_address(f"{args.host}:{args.port}")
    return HubConfig(
        broker=broker,
        database_address=database_address,
        host=host,
        port=port,
        public_url=args.public_url,
        share_as=args.share_as,
        webhook_url=read_secret(args.webhook_file) if args.webhook_file else args.webhook,
        escalate_after_s=args.escalate_after or HubConfig.escalate_after_s,
        remind_after_s=args.remind_after or HubConfig.remind_after_s,
        keep_days=args.keep_days or HubConfig.keep_days,
    )


def run_until_signal(args: argparse.Namespace) -> None:
    """Run the hub, and with --demo its broker and robots, until a termination signal."""
    if (args.demo is None) == (args.mqtt is None):
        raise UsageError("specify either --mqtt or --demo")
    if args.demo is not None and args.db:
        raise UsageError("--db cannot be used with --demo, which has a temporary database")
    with require_extra("hub", "The hub"):
        from edgefer.hub.app import run_hub
        from edgefer.hub.demo import run_demo_ward
    from edgefer.utils.signals import stop_on_signals

    with ExitStack() as stack:
        received_signals = stop_on_signals(stack, lambda: None)
        if args.demo is None:
            config = build_config(args, args.mqtt, args.db or DEFAULT_DATABASE)
        else:
            ward = stack.enter_context(run_demo_ward(args.demo))
            print(f"Sign in as {ward.user_name}, with the password {ward.password}", flush=True)
            config = build_config(args, ward.broker_url, ward.database_address)
        stack.enter_context(run_hub(config))
        while not received_signals:
            time.sleep(SIGNAL_POLL_INTERVAL_S)


def main(args: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    if args.backup or args.restore or args.add_user or args.remove_user or args.remove_robot:
        run_admin_command(args)
    else:
        run_until_signal(args)
    return 0
