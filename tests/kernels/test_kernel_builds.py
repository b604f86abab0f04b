"""Other builds of the kernels: with sanitizers, and cross-compiled to check vectorization."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support.helpers import CHECKOUT

pytestmark = pytest.mark.workstation

SOURCE_DIRECTORY = CHECKOUT / "edgefer" / "kernels" / "csrc"


@pytest.mark.parametrize("variant", ["", "-DEDGEFER_BASELINE_ONLY"])
def test_kernel_tests_pass_under_sanitizers(find_program, tmp_path, variant):
    compiler = find_program("gcc")
    shutil.copytree(CHECKOUT / "edgefer", tmp_path / "edgefer", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    compile_command = [compiler, "-O1", "-shared", "-fPIC", "-ffp-contract=off", *f"{flags} {variant}".split()]
    include_directory = subprocess.check_output(
        [sys.executable, "-c", "import sysconfig; print(sysconfig.get_path('include'))"]
    )
    library_path = tmp_path / "edgefer" / "kernels" / "_native.so"
    subprocess.run(
        [*compile_command, b"-I" + include_directory.strip(), *SOURCE_DIRECTORY.glob("*.c"), "-o", library_path],
        check=True,
    )
    runtimes = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {**os.environ, "LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    script = (
        "import sys, pytest; from edgefer.kernels import _native;"
        "assert _native.__file__.endswith('/_native.so'); sys.exit(pytest.main(['-q', '-s', *sys.argv[1:]]))"
    )
    result = subprocess.run(
        [
            sys.executable,
            "-c",
            script,
            *(CHECKOUT / "tests" / "kernels" / f"test_{name}.py" for name in ("kernels", "texture")),
        ],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


@pytest.mark.parametrize(
    ("compiler", "vector_arithmetic"),
    [
        ("aarch64-linux-gnu-gcc", r"\t(mul|mla|fmul|fcmgt|urhadd|cmhs)\tv\d+\.(4s|8h|16b)"),
        ("x86_64-linux-gnu-gcc", r"\tv(pmulld|mulps|cmp\w*ps|pavgb)\t.*%ymm"),
    ],
)
def test_each_kernel_is_vectorized(find_program, compiler, vector_arithmetic):
    command = [find_program(compiler), "-O3", "-ffp-contract=off", "-fno-math-errno", "-S", "-o", "-"]
    assembly = "".join(
        subprocess.check_output([*command, SOURCE_DIRECTORY / name], text=True)
        for name in ("sample.c", "decode.c", "texture.c")
    )
    functions = re.findall(r"^(\w+)[\w.]*:\n\.LFB(.*?)\.cfi_endproc", assembly, re.DOTALL | re.MULTILINE)
    vectorized = {name for name, body in functions if re.search(vector_arithmetic, body)}
    assert vectorized >= {
        "crop_plane",
        "reduce_plane",
        "convert_to_tensor",
        "mark_peaks",
        "dispatch_lbp_rows",
        "compute_gradients",
    }
