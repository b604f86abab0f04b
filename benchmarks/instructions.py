"""Instructions executed per frame on an emulated Cortex-A72, compared with the peers', on the scenes of speed.py.

EDGEFER_ARM names the directory that .ci/prepare-arm filled. An instruction count is not a time: it ignores cache
misses and the cost of each instruction. The OpenVINO peer is omitted, because only the main thread is counted.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import get_shared_directory, print_table
from speed import SCENE_FRAME_COUNT, SCENES, append_reversed, build_scene, parse_arguments

from support.arm_emulation import EMULATOR, build_arm_package, run_arm_python

PEERS = ("opencv", "tuned")
DEFAULT_SCENES = ("720p, 1 face", "720p, 4 faces", "720p, 16 faces")
# Arguments: the frames' file, the peers' directory, then pipelines as "peer=NAME" or "engine=NAME".
GUEST_SCRIPT = """
import contextlib, itertools, os, sys
import numpy as np
from edgefer import Analyzer

def emit_marker():
    with contextlib.suppress(OSError):
        os.lseek(987654, 0, 0)  # MARKER_DESCRIPTOR in count_instructions.c

frames = list(np.load(sys.argv[1]))
sys.path.append(sys.argv[2])
for kind, name in (argument.split("=", 1) for argument in sys.argv[3:]):
    if kind == "peer":  # A peer does the same work on every frame.
        import peers
        process_frame = peers.PEERS[name](threads=1).process
        warm_up_count = 1
        frame_count = 1
    else:  # Complete periods of the full-frame detection, which runs on every seventh frame.
        analyzer = Analyzer(name or None)
        timestamps_s = itertools.count(0, 1 / 30)
        process_frame = lambda frame: analyzer.process(frame, next(timestamps_s))
        warm_up_count = 3
        frame_count = 21
    for frame in frames[:warm_up_count]:
        process_frame(frame)
    emit_marker()
    face_count = sum(len(process_frame(frame)) for frame in frames[warm_up_count : warm_up_count + frame_count])
    emit_marker()
    print(frame_count, face_count)
"""


def build_plugin(directory: Path) -> Path:
    """Compile count_instructions.c into `directory`, for the installed qemu."""
    version = subprocess.check_output([EMULATOR, "--version"], text=True).split()[2]
    major_version = int(re.findall(r"\d+", version)[0])
    plugin = directory / "count_instructions.so"
    flags = ["-O2", "-shared", "-fPIC", f"-DPLUGIN_API_VERSION={1 if major_version < 9 else 2}"]
    subprocess.run(["gcc", *flags, Path(__file__).with_name("count_instructions.c"), "-o", plugin], check=True)
    return plugin


def install_onnxruntime(directory: Path) -> None:
    """Install ONNX Runtime's Arm build, which the peers need, into `directory`."""
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 37)]
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.11", f"--target={directory}"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *platforms, "onnxruntime"], check=True)


def main() -> None:
    args = parse_arguments(__doc__)
    peers_directory = get_shared_directory() / "peers"
    if not os.environ.get("EDGEFER_ARM"):
        print("Skipped: set EDGEFER_ARM to the directory that .ci/prepare-arm filled.")
        return
    arm_directory = Path(os.environ["EDGEFER_ARM"]).resolve()
    engines = args.engine or [""]
    pipelines = [*(f"peer={name}" for name in PEERS), *(f"engine={name}" for name in engines)]
    rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        build_arm_package(arm_directory, directory)
        install_onnxruntime(directory)
        emulator_options = ["-plugin", build_plugin(directory)]
        (directory / "guest.py").write_text(GUEST_SCRIPT)
        for scene in args.scenes or DEFAULT_SCENES:
            frames = build_scene(SCENES[scene])
            np.save(directory / "frames.npy", append_reversed(frames)[:SCENE_FRAME_COUNT])
            arguments = [directory / "guest.py", directory / "frames.npy", peers_directory, *pipelines]
            result = run_arm_python(arm_directory, directory, "cortex-a72", arguments, emulator_options)
            if result.returncode:
                sys.exit(f"The emulated run failed with status {result.returncode}: {result.stderr[-2000:]}")
            frame_counts, face_counts = np.loadtxt(result.stdout.splitlines()).T
            # Each pipeline emits a marker before and after its measured frames.
            instruction_counts = np.array(re.findall(r"instruction_count=(\d+)", result.stderr)[1::2], float)
            millions = instruction_counts / frame_counts / 1e6
            faces_per_frame = face_counts / frame_counts
            peer_millions = millions[: len(PEERS)]
            for index, engine in enumerate(engines, len(PEERS)):
                counts = (f"{count:.1f}" for count in (millions[index], *peer_millions))
                ratios = (f"{count / millions[index]:.1f}x" for count in peer_millions)
                faces = " / ".join(f"{count:.1f}" for count in (faces_per_frame[index], *faces_per_frame[: len(PEERS)]))
                rows.append([scene, engine or "default", *counts, *ratios, faces])
    print("Millions of instructions per frame, on an emulated Cortex-A72.\n")
    print_table(["Scene", "Classifier", "edgefer", *PEERS, *(f"Against {name}" for name in PEERS), "Faces found"], rows)


if __name__ == "__main__":
    main()
