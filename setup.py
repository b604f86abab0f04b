"""Builds the C kernels and bundles the recipes. All other metadata is in pyproject.toml."""

from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py


class BuildWithRecipes(build_py):
    """Also copies export/*.toml to edgefer/recipes/. An editable installation reads them from export/."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        directory = Path(self.build_lib, "edgefer", "recipes")
        self.mkpath(str(directory))
        for path in Path("export").glob("*.toml"):
            self.copy_file(str(path), str(directory / path.name))


setup(
    cmdclass={"build_py": BuildWithRecipes},
    ext_modules=[
        Extension(
            "edgefer.kernels._native",
            sources=sorted(glob("edgefer/kernels/csrc/*.c")),
            depends=sorted(glob("edgefer/kernels/csrc/*.h")),
            # Disabling fused multiply-adds makes x86-64 and Arm round identically.
            extra_compile_args=["-O3", "-std=gnu11", "-ffp-contract=off", "-fno-wrapv", "-fno-math-errno", "-g0"],
            libraries=["m"],
        )
    ],
)
