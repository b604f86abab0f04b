"""Filtering a native library's log lines must not discard another thread's output."""

import subprocess
import sys

import pytest

CONCURRENT_LOGGING = """
import ctypes, os, sys, threading, time
from edgefer import Analyzer

libc = ctypes.CDLL(None)
c_stderr = ctypes.c_void_p.in_dll(libc, "stderr")
is_done = False

def write_log_lines():
    count = 0
    while not is_done:
        sys.stderr.write(f"INFO: python {count}\\n")
        sys.stderr.flush()
        os.write(2, b"INFO: direct %d\\n" % count)
        libc.fprintf(ctypes.c_void_p(c_stderr.value), b"INFO: native %d\\n", count)
        os.write(1, b"%d\\n" % count)
        count += 1
        time.sleep(0.0002)
    os.write(1, b"%d" % count)

thread = threading.Thread(target=write_log_lines, daemon=True)
thread.start()
for _ in range(3):
    Analyzer(sys.argv[1]).close()
is_done = True
thread.join()
"""


@pytest.mark.parametrize("engine", ["nano", "nano.onnx"])
def test_other_threads_lose_no_lines_while_an_analyzer_opens(engine):
    if engine.endswith(".onnx"):
        pytest.importorskip("onnxruntime")
    result = subprocess.run([sys.executable, "-c", CONCURRENT_LOGGING, engine], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    *printed_indices, count = map(int, result.stdout.split())
    assert printed_indices == list(range(count))
    expected = [f"INFO: {writer} {index}" for writer in ("python", "direct", "native") for index in range(count)]
    assert sorted(result.stderr.splitlines()) == sorted(expected)
