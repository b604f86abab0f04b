"""`edgefer doctor`."""

from __future__ import annotations

import argparse
import json

from edgefer.utils.stdio import escape_control_characters

HELP = "check the board, cameras, sensors and each back end, with a remedy for every fault"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("engines", nargs="*", metavar="ENGINE", help="engine files to test, besides those in engines/")
    parser.add_argument("--json", action="store_true", help="print the findings as a JSON array")


def main(args: argparse.Namespace) -> int:
    """Print every finding. Return 1 if any is a fault, and otherwise 0."""
    from edgefer.doctor.runner import run_checks

    findings = []
    for finding in run_checks(args.engines):
        findings.append(finding)
        if not args.json:
            print(escape_control_characters(f"{finding.status:7}{finding.subject:14} {finding.detail}"), flush=True)
    if args.json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
    return int(any(finding.status == "fault" for finding in findings))
