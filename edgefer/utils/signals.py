"""Graceful shutdown on termination signals."""

from __future__ import annotations

import signal
from contextlib import ExitStack
from typing import Callable


def stop_on_signals(stack: ExitStack, stop: Callable[[], None]) -> list[int]:
    """Call `stop` on SIGINT, SIGTERM or SIGHUP until `stack` closes, so that outputs can be finalized.

    Return a list to which the number of each received signal is appended.
    """
    received_signals: list[int] = []

    def handle_signal(signal_number: int, _: object) -> None:
        received_signals.append(signal_number)
        stop()

    signal_numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it must stay ignored.
        signal_numbers.append(signal.SIGHUP)
    for signal_number in signal_numbers:
        previous_handler = signal.signal(signal_number, handle_signal)
        stack.callback(signal.signal, signal_number, previous_handler)
    return received_signals
