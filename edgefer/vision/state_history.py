"""The recent states of a streaming classifier for one face."""

from __future__ import annotations

from collections import deque

import numpy as np

MIN_AGE_S = 0.095  # Streaming models are trained at 10 frames per second. The margin allows for rounded timestamps.
MAX_GAP_S = 0.5  # After a longer interval between frames, every state is discarded.
MAX_STATE_COUNT = 64


class StateHistory:
    """Stores each frame's state, so that the model receives one of the same age at any frame rate."""

    def __init__(self) -> None:
        self._entries: deque[tuple[float, np.ndarray]] = deque(maxlen=MAX_STATE_COUNT)  # (time_s, state), oldest first.

    def get_state(self, time_s: float) -> np.ndarray | None:
        """Return the newest state that is at least `MIN_AGE_S` old at `time_s`, else the oldest, or None if empty."""
        entries = self._entries
        if entries and not 0 < time_s - entries[-1][0] <= MAX_GAP_S:
            entries.clear()
        while len(entries) > 1 and time_s - entries[1][0] >= MIN_AGE_S:
            entries.popleft()
        return entries[0][1] if entries else None

    def add_state(self, time_s: float, state: np.ndarray) -> None:
        """Store the `state` that the model returned for the frame at `time_s`."""
        self._entries.append((time_s, state))
