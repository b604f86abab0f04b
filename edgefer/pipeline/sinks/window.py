"""A sink that shows a window. It uses Tk, so that the base install needs no graphical build of OpenCV."""

from __future__ import annotations

import time
from typing import Callable

import cv2

from edgefer.capture.base import Frame
from edgefer.errors import OutputError
from edgefer.pipeline.sinks.drawing import annotate_image, letterbox_image
from edgefer.vision.face import Face

MAX_SCREEN_FRACTION = 0.85
SLIDE_DURATION_S = 1.0
EVENT_POLL_INTERVAL_S = 0.02


class WindowSink:
    """Shows the annotated frames. Unless `is_live`, `write` blocks until each frame's timestamp.

    Q, Escape or closing the window calls `on_close`. Raises `OutputError` if Tk or a display is missing.
    """

    def __init__(self, is_live: bool, on_close: Callable[[], None]) -> None:
        try:
            import tkinter
        except ImportError:
            raise OutputError("--show requires Tk. Run `sudo apt install python3-tk`, or use --annotate.") from None
        try:
            self._root = tkinter.Tk()
        except tkinter.TclError as error:
            raise OutputError(f"--show cannot open a window: {error}. Set DISPLAY, or use --annotate.") from None
        self._root.title("edgefer")
        self._tk_image = tkinter.PhotoImage(master=self._root)
        tkinter.Label(self._root, image=self._tk_image, borderwidth=0).pack()
        self._root.protocol("WM_DELETE_WINDOW", self._request_close)
        for key in ("q", "<Escape>"):
            self._root.bind(key, lambda _: self._request_close())
        self._is_live = is_live
        self._on_close = on_close
        self._is_close_requested = False
        self._started_at: float | None = None

    def write(self, frame: Frame, faces: list[Face]) -> None:
        image = frame.image
        max_width = MAX_SCREEN_FRACTION * self._root.winfo_screenwidth()
        max_height = MAX_SCREEN_FRACTION * self._root.winfo_screenheight()
        scale = min(1.0, max_width / image.width, max_height / image.height)
        width = max(1, round(image.width * scale))
        height = max(1, round(image.height * scale))
        _, pixmap = cv2.imencode(".ppm", letterbox_image(annotate_image(image, faces), width, height))
        if self._started_at is None:
            self._started_at = time.monotonic()
        if not self._is_live:
            self._process_events_until(self._started_at + frame.time_s)
        self._tk_image.configure(data=pixmap.tobytes(), format="ppm", width=width, height=height)
        self._root.update()
        if frame.file is not None:
            self._process_events_until(time.monotonic() + SLIDE_DURATION_S)

    def close(self) -> None:
        self._root.destroy()

    def _request_close(self) -> None:
        self._is_close_requested = True
        self._on_close()

    def _process_events_until(self, deadline: float) -> None:
        while not self._is_close_requested and (remaining_s := deadline - time.monotonic()) > 0:
            time.sleep(min(remaining_s, EVENT_POLL_INTERVAL_S))
            self._root.update()
