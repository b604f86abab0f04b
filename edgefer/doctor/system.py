"""Checks of the board, its libraries, cameras, device permissions and power sensor."""

from __future__ import annotations

import os
import platform
import time
from importlib import import_module, metadata, util
from pathlib import Path
from typing import Iterator

from edgefer import __version__
from edgefer.capture.factory import open_camera_source
from edgefer.capture.reader import ThreadedFrameReader
from edgefer.doctor.finding import Finding
from edgefer.errors import SourceError
from edgefer.telemetry.power import SAMPLE_INTERVAL_S, PowerMeter
from edgefer.telemetry.sensors import find_sensor
from edgefer.utils import system_info

PACKAGE_BY_MODULE = {"numpy": "numpy", "av": "av", "PIL": "pillow", "cv2": "opencv-python-headless"}
CORAL_PCIE_NODE = "dev/apex_0"
CORAL_USB_IDS = ("1a6e:089a", "18d1:9302")  # Before and after its firmware is loaded.
ACCELERATOR_NODES = (
    "dev/nvmap",
    "dev/nvhost-ctrl-gpu",
    "dev/nvidia0",
    "dev/dri/renderD128",
    CORAL_PCIE_NODE,
    "dev/vcio",
)
JETSON_CSI_PREFIX = "vi-output"
# These video devices are codecs, image processors or raw CSI receivers.
NON_CAMERA_PREFIXES = ("bcm2835", "pispbe", "rpivid", "rpi-hevc", "rp1-cfe", "unicam", JETSON_CSI_PREFIX)
INT8_DOT_PRODUCT_FEATURES = {"asimddp", "avx_vnni", "avx512_vnni"}


def check_versions() -> Iterator[Finding]:
    """Report the board and library versions, and any OpenCV wheel that shadows JetPack's."""
    board = f"{system_info.get_board_name()}, {platform.machine()}"
    if l4t_version := system_info.get_l4t_version():
        board += f", L4T {l4t_version}"
    yield Finding(subject="board", status="ok", detail=board)
    versions = [f"edgefer {__version__}", f"Python {platform.python_version()}"]
    for module, package in PACKAGE_BY_MODULE.items():
        try:
            versions.append(f"{module} {import_module(module).__version__}")
        except ImportError as error:
            remedy = f"On a board, run its installer in deploy/; elsewhere: pip install --force-reinstall {package}"
            yield Finding(subject=module, status="fault", detail=f"Import failed ({error}). {remedy}")
    yield Finding(subject="versions", status="ok", detail=", ".join(versions))
    if system_info.is_jetson():
        for distribution in metadata.distributions():
            name = distribution.metadata["Name"] or ""
            if name.startswith(("opencv-python", "opencv-contrib-python")):
                detail = f"{name} shadows JetPack's OpenCV, which CSI cameras require. Run: pip uninstall {name}"
                yield Finding(subject="OpenCV", status="fault", detail=detail)


def check_processor() -> Iterator[Finding]:
    """Report whether the CPU has int8 dot-product instructions."""
    if features := ", ".join(sorted(INT8_DOT_PRODUCT_FEATURES & system_info.get_cpu_features())):
        yield Finding(subject="int8", status="ok", detail=f"The CPU has dot-product instructions ({features}).")
    else:
        detail = "The CPU has no dot-product instructions, so inference is slower. Run: edgefer bench"
        yield Finding(subject="int8", status="absent", detail=detail)


def list_camera_addresses() -> list[str]:
    """Return a `--camera` address for each V4L2 camera, and for the first CSI camera."""
    addresses = []
    has_jetson_csi = False
    for device in sorted(system_info.ROOT.glob("sys/class/video4linux/video*")):
        name = system_info.read_system_file(f"sys/class/video4linux/{device.name}/name")
        node_index = system_info.read_system_file(f"sys/class/video4linux/{device.name}/index")
        has_jetson_csi |= name.startswith(JETSON_CSI_PREFIX)
        if node_index == "0" and not name.startswith(NON_CAMERA_PREFIXES):  # A webcam's second node is for metadata.
            addresses.append(f"/dev/{device.name}")
    if has_jetson_csi or (util.find_spec("picamera2") and any(system_info.ROOT.glob("dev/v4l-subdev*"))):
        addresses.append("csi://0")
    return addresses


def check_cameras() -> Iterator[Finding]:
    """Read one frame from each attached camera."""
    addresses = list_camera_addresses()
    if not addresses:
        detail = "No camera is attached. Connect one, or use --camera rtsp://... or --input."
        yield Finding(subject="camera", status="absent", detail=detail)
    for address in addresses:
        try:
            with ThreadedFrameReader(open_camera_source(address, system_info.CAMERA_SIZE, colour=False)) as reader:
                image = next(iter(reader)).image
            yield Finding(subject=address, status="ok", detail=f"Captured a {image.width}x{image.height} frame.")
        except (SourceError, ImportError) as error:
            yield Finding(subject=address, status="fault", detail=str(error))


def list_coral_usb_nodes() -> list[Path]:
    """Return the device node of each USB Coral."""
    nodes = []
    for device in system_info.ROOT.glob("sys/bus/usb/devices/*"):
        vendor_id, product_id, bus_number, device_number = (
            system_info.read_system_file(f"sys/bus/usb/devices/{device.name}/{attribute}")
            for attribute in ("idVendor", "idProduct", "busnum", "devnum")
        )
        if f"{vendor_id}:{product_id}" in CORAL_USB_IDS:
            nodes.append(system_info.ROOT / f"dev/bus/usb/{int(bus_number):03}/{int(device_number):03}")
    return nodes


def has_coral() -> bool:
    """Return whether a Coral is attached by USB or PCIe."""
    return bool(list_coral_usb_nodes()) or (system_info.ROOT / CORAL_PCIE_NODE).exists()


def check_permissions() -> Iterator[Finding]:
    """Report whether this user can open each accelerator's device node."""
    nodes = [system_info.ROOT / name for name in ACCELERATOR_NODES] + list_coral_usb_nodes()
    for node in filter(Path.exists, nodes):
        if os.access(node, os.R_OK | os.W_OK):
            yield Finding(subject=str(node), status="ok", detail="Readable and writable.")
        elif node.group() == "root":
            detail = "Only root may open it. Install its driver's udev rules, and reboot."
            yield Finding(subject=str(node), status="fault", detail=detail)
        else:
            detail = f"Permission denied. Run `sudo usermod -aG {node.group()} $USER`, and log in again."
            yield Finding(subject=str(node), status="fault", detail=detail)


def check_power() -> Iterator[Finding]:
    """Read the board's power sensor."""
    with PowerMeter(find_sensor()) as meter:
        time.sleep(2 * SAMPLE_INTERVAL_S if meter.sensor else 0)  # An energy counter needs two samples.
    if meter.mean_w is None:
        yield Finding(subject="power", status="absent", detail=f"Power will be reported as null: {meter.note}.")
    else:
        yield Finding(subject="power", status="ok", detail=f"{meter.mean_w:.2f} W for {meter.note}.")
