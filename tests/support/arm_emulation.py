"""Running edgefer on 64-bit Arm under qemu, with the Python that .ci/prepare-arm puts in `arm_directory`."""

import os
import shutil
import subprocess
from pathlib import Path

COMPILER = "aarch64-linux-gnu-gcc"
EMULATOR = "qemu-aarch64"
# Raspberry Pi 4 and 5. Only the second has dot-product instructions, so LiteRT selects other kernels on each.
CPUS = {
    "cortex-a72": ("0xd08", "fp asimd evtstrm crc32 cpuid"),
    "cortex-a76": ("0xd0b", "fp asimd evtstrm crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp"),
}


def build_arm_package(arm_directory, output_directory):
    """Copy the package into `output_directory`, and cross-compile its kernels."""
    source = Path(__file__).resolve().parents[2] / "edgefer"
    shutil.copytree(source, output_directory / "edgefer", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    kernels = output_directory / "edgefer" / "kernels"
    include = arm_directory / "root" / "usr" / "include"
    flags = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-shared", "-fPIC"]
    flags += [f"-I{include}/python3.11", "-idirafter", include]
    subprocess.run([COMPILER, *flags, *kernels.glob("csrc/*.c"), "-o", kernels / "_native.so"], check=True)


def run_arm_python(arm_directory, package_directory, cpu, arguments, emulator_options=()):
    """Run Python with `arguments` on the emulated `cpu`, and return the completed process."""
    root = arm_directory / "root"
    # LiteRT reads this file to choose its kernels, and qemu would otherwise expose the host's.
    part, features = CPUS[cpu]
    core_description = f"Features\t: {features}\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: {part}\n\n"
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc" / "cpuinfo").write_text(
        "".join(f"processor\t: {index}\n{core_description}" for index in range(os.cpu_count()))
    )
    python_path = f"{package_directory}:{arm_directory / 'site'}"
    environment = {**os.environ, "PYTHONHOME": str(root / "usr"), "PYTHONPATH": python_path}
    command = [EMULATOR, *emulator_options, "-cpu", cpu, "-L", root, root / "usr" / "bin" / "python3.11", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)
