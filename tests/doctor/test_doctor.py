import json
import os
import sys
import time
from functools import partial

import cv2
import pytest

from edgefer.capture.factory import open_camera_source
from edgefer.doctor import engines, isolation, system
from edgefer.doctor.finding import Finding
from edgefer.utils import system_info
from support.fakes import cameras, coral, gpu, onnx_gpu
from support.helpers import copy_model, write_tree


@pytest.fixture(autouse=True)
def system_root(tmp_path, monkeypatch):
    monkeypatch.setattr(system_info, "ROOT", tmp_path)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    return tmp_path


def run_doctor(edgefer, *arguments):
    """Run the command, check its exit status, and return the last finding on each subject."""
    result = edgefer("doctor", "--json", *arguments)
    findings = [Finding(**fields) for fields in json.loads(result.stdout)]
    assert result.returncode == any(finding.status == "fault" for finding in findings)
    return {finding.subject: finding for finding in findings}


def test_machine_without_accelerators_has_no_fault(edgefer):
    statuses = {subject: finding.status for subject, finding in run_doctor(edgefer).items()}
    expected = {"LiteRT": "ok", "ONNX Runtime": "ok", "TensorRT": "absent", "power": "absent", "int8": "absent"}
    assert statuses.items() >= expected.items()
    assert "fault" not in statuses.values()


def test_onnxruntime_gpu_without_tensorrt_is_not_a_fault(monkeypatch):
    onnx_gpu.install(monkeypatch)
    assert [finding.status for finding in engines.check_onnxruntime()] == ["ok", "ok", "absent"]


@pytest.mark.parametrize(
    ("cpuinfo_line", "expected_status"),
    [
        ("Features\t: fp asimd evtstrm crc32 cpuid", "absent"),
        ("Features\t: fp asimd fphp asimdhp asimdrdm asimddp", "ok"),
        ("flags\t\t: fpu avx avx2", "absent"),
        ("flags\t\t: fpu avx2 avx_vnni", "ok"),
    ],
)
def test_int8_dot_product_support_is_detected(system_root, cpuinfo_line, expected_status):
    write_tree(system_root, {"proc/cpuinfo": f"processor\t: 0\n{cpuinfo_line}\n"})
    assert [finding.status for finding in system.check_processor()] == [expected_status]


def test_engine_that_fails_its_self_test_is_a_fault(edgefer):
    copy_model("nano.tflite", "engines/valid.tflite")
    copy_model("nano.onnx", "wrong.onnx", probe=[3.0] * 9)
    findings = run_doctor(edgefer, "wrong.onnx")
    assert findings["engines/valid.tflite"].status == "ok"
    assert findings["wrong.onnx"].status == "fault"


def test_jetson_requires_tensorrt_and_the_system_opencv(edgefer, system_root, monkeypatch):
    write_tree(system_root, {"etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 1"})
    findings = run_doctor(edgefer)
    assert "R36.4.3" in findings["board"].detail
    assert findings["TensorRT"].status == "fault"
    assert "pip uninstall opencv-python" in findings["OpenCV"].detail
    gpu.install_for_subprocesses(monkeypatch, system_root / "site")
    assert "passed its self-test on tensorrt" in run_doctor(edgefer)["TensorRT"].detail


def test_back_end_crash_is_reported_as_a_fault(edgefer, system_root, monkeypatch):
    crashing_modules = {
        "onnxruntime.py": "import os, sys; print('assertion failed', file=sys.stderr); os.abort()",
        "tensorrt.py": "print('log line'); raise MemoryError",
    }
    write_tree(system_root / "site", crashing_modules)
    monkeypatch.syspath_prepend(system_root / "site")
    copy_model("nano.onnx", "engines/ward.onnx")
    findings = run_doctor(edgefer)
    assert findings["LiteRT"].status == "ok"
    cause_by_subject = {"ONNX Runtime": "Aborted", "TensorRT": "MemoryError", "engines/ward.onnx": "Aborted"}
    for subject, cause in cause_by_subject.items():
        assert findings[subject].status == "fault"
        assert cause in findings[subject].detail


def test_onnxruntime_abort_with_offline_cores_is_not_a_fault_on_a_jetson(system_root, monkeypatch):
    cpu_files = {"sys/devices/system/cpu/online": "0-3", "sys/devices/system/cpu/present": "0-7"}
    write_tree(system_root, {"etc/nv_tegra_release": "# R35 (release), REVISION: 4.1", **cpu_files})
    write_tree(system_root / "site", {"onnxruntime.py": "import os; os.abort()"})
    monkeypatch.syspath_prepend(system_root / "site")
    finding = next(finding for finding in engines.check_backends() if finding.subject == "ONNX Runtime")
    assert finding.status == "absent"
    assert "nvpmodel" in finding.detail


def test_back_end_timeout_is_reported_as_a_fault(monkeypatch):
    monkeypatch.setattr(isolation, "CHECK_TIMEOUT_S", 0.2)
    findings = isolation.run_isolated("TensorRT", partial(time.sleep, 999), "Reboot.")
    assert findings == [Finding(subject="TensorRT", status="fault", detail="Timed out after 0.2 s. Reboot.")]


def test_attached_but_inaccessible_coral_is_a_fault(edgefer, system_root, monkeypatch, find_program):
    usb_attributes = {"idVendor": "1a6e", "idProduct": "089a", "busnum": 2, "devnum": 3}
    write_tree(system_root / "sys/bus/usb/devices/2-1", usb_attributes)
    write_tree(system_root, {"dev/bus/usb/002/003": ""})
    coral.install_library(monkeypatch, system_root, find_program("gcc"), "unplugged")
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *_: False)
        findings = run_doctor(edgefer)
    assert findings["Edge TPU"].status == "fault"
    assert findings[str(system_root / "dev/bus/usb/002/003")].status == "fault"


def test_camera_check_skips_metadata_nodes_and_codecs(edgefer, system_root, monkeypatch, portrait):
    devices = {
        "video0": {"name": "Webcam", "index": 0},
        "video1": {"name": "Webcam", "index": 1},
        "video2": {"name": "bcm2835-codec-decode", "index": 0},
    }
    for device, attributes in devices.items():
        write_tree(system_root / "sys/class/video4linux" / device, attributes)
    monkeypatch.setattr(cv2, "VideoCapture", cameras.create_v4l2_driver(portrait, "MJPG"))
    monkeypatch.setattr(
        system, "open_camera_source", lambda _, size, colour: open_camera_source("/dev/null", size, colour)
    )
    camera_findings = [finding for subject, finding in run_doctor(edgefer).items() if "video" in subject]
    assert camera_findings == [Finding(subject="/dev/video0", status="ok", detail="Captured a 512x512 frame.")]
