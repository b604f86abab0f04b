"""Installation outside the checkout with only the declared dependencies, and the board installers."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from edgefer.metadata.artifacts import BUNDLED_MODELS
from support.helpers import CHECKOUT, read_json_lines, write_program

pytestmark = pytest.mark.workstation

MAX_WHEEL_BYTES = 20e6


def run_command(*command, **options):
    """Run `command`, which must succeed, and return its stdout."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout


@pytest.fixture(autouse=True)
def clear_python_path(monkeypatch):
    """A checkout on PYTHONPATH would shadow the installed package."""
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture
def repository(find_program, tmp_path):
    """A Git repository with the working tree's current files, without its build outputs."""
    directory = tmp_path / "repository"
    git = find_program("git")
    names = run_command(git, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    for name in filter(None, names.split("\0")):
        if (CHECKOUT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, directory / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Test"]):
        run_command(git, *arguments, cwd=directory)
    return directory


def assert_archives_are_complete(repository, sdist_path, wheel_path):
    package_files = set(run_command("git", "ls-files", "edgefer", cwd=repository).split())
    recipe_names = {path.name for path in repository.glob("export/*.toml")}
    assert "nano.toml" in recipe_names

    with tarfile.open(sdist_path) as sdist:
        sdist_files = {name.partition("/")[2] for name in sdist.getnames()}
    assert package_files - sdist_files == set()
    assert {f"export/{name}" for name in recipe_names} - sdist_files == set()

    with zipfile.ZipFile(wheel_path) as wheel:
        wheel_files = set(wheel.namelist())
    assert wheel_path.stat().st_size < MAX_WHEEL_BYTES
    assert {name.partition("/")[0].partition("-")[0] for name in wheel_files} == {"edgefer"}
    assert {name for name in package_files if not name.endswith(".c")} - wheel_files == set()
    assert {f"edgefer/recipes/{name}" for name in recipe_names} - wheel_files == set()


def test_wheel_and_git_url_each_install_and_run(repository, video_path):
    run_command(sys.executable, "-m", "build", "--outdir", "dist", repository)  # Builds the wheel from the sdist.
    (sdist_path,) = Path("dist").glob("*.tar.gz")
    (wheel_path,) = Path("dist").glob("*.whl")
    assert_archives_are_complete(repository, sdist_path, wheel_path)

    run_command(sys.executable, "-m", "venv", "venv")
    executable = Path("venv/bin/edgefer").absolute()
    outputs = ("--output", "out.jsonl", "--annotate", "out.mp4", "--overwrite")
    print_recipe_path = (
        "from edgefer.metadata.recipe import list_bundled_recipes; print(list_bundled_recipes()['nano'])"
    )
    for requirement in (wheel_path, f"git+{repository.as_uri()}"):
        run_command("venv/bin/pip", "uninstall", "-qy", "edgefer")
        run_command("venv/bin/pip", "install", "-q", "--no-compile", requirement)
        run_command(executable, "run", "--input", video_path, *outputs)
        assert read_json_lines("out.jsonl")[-1]["faces"][0]["label"] == "happy"
        assert "site-packages/edgefer/recipes/" in run_command("venv/bin/python", "-c", print_recipe_path)

    # After the README's steps, the working directory is a checkout without built kernels. Workers must not import it.
    bench_flags = ("--engine", "nano", "--input", video_path, "--mode", "flat-out", "--duration", "0.1")
    assert "FPS" in run_command(executable, "bench", *bench_flags, cwd=repository)
    assert "torch" not in run_command("venv/bin/pip", "list").lower()
    models = json.loads(run_command(executable, "models", "--json"))
    assert [model["name"] for model in models if model["shipped"]] == list(BUNDLED_MODELS)
    export_result = subprocess.run([executable, "export", "nano", "--output", "n.onnx"], capture_output=True, text=True)
    assert export_result.stderr.count("\n") == 1
    assert ".[onnx]" in export_result.stderr


@pytest.fixture
def installer_environment(get_prepared_directory, tmp_path):
    """Debian's Python and OpenCV replace a board's. A fake apt-get logs its arguments."""
    get_prepared_directory("EDGEFER_TEST_ALL")
    write_program(tmp_path / "bin", "apt-get", f'#!/bin/sh\necho "$@" >> {tmp_path}/apt.log\n')
    write_program(tmp_path / "bin", "id", "#!/bin/sh\necho 0\n")
    path = f"{tmp_path}/bin:{os.environ['PATH']}"
    return {**os.environ, "PATH": path, "PREFIX": str(tmp_path / "opt"), "BIN": str(tmp_path / "bin")}


def analyze_gstreamer_pipeline(pipeline):
    outputs = ("--output", "out.jsonl", "--overwrite")
    run_command("bin/edgefer", "run", "--camera", f"gst:{pipeline}", "--duration", "1", *outputs)
    return read_json_lines("out.jsonl")


def test_pi_installer_keeps_system_libraries_and_gstreamer_works(repository, installer_environment, portrait):
    run_command(repository / "deploy" / "install-pi.sh", env=installer_environment)
    script = "import cv2, numpy; print(cv2.__file__, numpy.__file__)"
    assert run_command("opt/bin/python", "-c", script) == run_command("/usr/bin/python3", "-c", script)

    assert not any(row["faces"] for row in analyze_gstreamer_pipeline("videotestsrc is-live=true"))
    portrait[:360, :510].tofile("face.bgr")  # GStreamer pads rows of this width.
    parser = "rawvideoparse format=bgr width=510 height=360 plane-strides=<1530> frame-size=550800"
    rows = analyze_gstreamer_pipeline(f"filesrc location=face.bgr ! {parser} ! imagefreeze is-live=true ! videoconvert")
    (face,) = rows[-1]["faces"]
    assert face["label"] == "happy"


def run_jetson_installer(environment, directory, l4t_release):
    """Run the installer with a fake pip that logs its arguments, because the packages are for another architecture."""
    Path("release").write_text(f"# R{l4t_release} (release), REVISION: 4.1, GCID: 1\n")
    system_python = '#!/bin/sh\n[ "$2" = "import tensorrt" ] || [ "$2" = venv ] || exec /usr/bin/python3 "$@"\n'
    write_program(directory / "bin", "python", system_python)
    (directory / "opt").mkdir()
    venv_python = (
        f'#!/bin/sh\nif [ "$2" = pip ]; then echo "$@" >> {directory}/pip.log; else exec {sys.executable} "$@"; fi\n'
    )
    write_program(directory / "opt" / "bin", "python", venv_python)
    write_program(directory / "opt" / "bin", "edgefer", "#!/bin/sh\n")
    environment = {**environment, "RELEASE_FILE": "release", "PYTHON": str(directory / "bin" / "python")}
    return subprocess.run(CHECKOUT / "deploy" / "install-jetson.sh", env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("l4t_release", "cuda_requirement"),
    [(35, "cuda-python==11.8"), (36, "cuda-bindings>=12"), (39, "cuda-bindings>=13")],
)
def test_jetson_installer_matches_cuda_and_omits_opencv_and_tensorrt(
    installer_environment, tmp_path, l4t_release, cuda_requirement
):
    result = run_jetson_installer(installer_environment, tmp_path, l4t_release)
    assert result.returncode == 0, result.stderr
    requested_packages = "".join(Path(name).read_text() for name in ("pip.log", "apt.log", "opt/requirements.txt"))
    assert cuda_requirement in requested_packages
    assert "msgspec" in requested_packages
    assert not any(name in requested_packages for name in ("opencv", "tensorrt", "nvinfer"))
    assert Path("opt/constraints.txt").read_text().startswith("numpy==1.")


def test_jetson_installer_rejects_an_unsupported_release(installer_environment, tmp_path):
    result = run_jetson_installer(installer_environment, tmp_path, l4t_release=32)
    assert result.returncode == 1
    assert "not JetPack 5, 6 or 7" in result.stderr
