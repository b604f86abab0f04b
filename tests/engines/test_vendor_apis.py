"""Every public name and signature in the fakes exists in the vendors' real bindings."""

import ast
import enum
import inspect
import json
import os
import re
import subprocess

import numpy as np
import pytest

from support.fakes import cameras, gpu

pytestmark = pytest.mark.workstation

INTROSPECTION_SCRIPT = """
import json, sys, importlib
module = importlib.import_module(sys.argv[1])
def describe_member(owner, member):
    if callable(member):
        return str(member.__doc__)
    return int(member) if isinstance(member, owner) else ""
def describe_members(owner):
    return {name: describe_member(owner, getattr(owner, name, None)) for name in dir(owner)}
types = {name: value for name, value in vars(module).items() if isinstance(value, type)}
types["Severity"] = module.ILogger.Severity
print(json.dumps({name: describe_members(owner) for name, owner in types.items()}))
"""


def list_public_names(owner):
    if isinstance(owner, enum.EnumMeta):
        return list(owner.__members__)
    return [name for name in dir(owner) if not name.startswith("_")]


def list_parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def iter_overloads(docstring, name):
    """Yield the parameter names of each pybind11 signature in `docstring`, and how many have no default."""
    for parameter_text in re.findall(rf"{name}\(self: [\w.]+(.*)\) ->", docstring):
        declarations = re.split(r", (?=\w+: )", parameter_text)[1:]
        yield (
            [declaration.partition(":")[0] for declaration in declarations],
            sum(" = " not in declaration for declaration in declarations),
        )


@pytest.mark.parametrize("version", gpu.VERSIONS)
def test_tensorrt_fake_matches_real_api(get_prepared_directory, version):
    directory = get_prepared_directory("EDGEFER_VENDOR") / f"tensorrt-{version}"
    environment = {**os.environ, "LD_LIBRARY_PATH": str(directory / "stubs"), "PYTHONPATH": str(directory)}
    package = "tensorrt" if (directory / "tensorrt").is_dir() else "tensorrt_bindings"
    real = json.loads(
        subprocess.check_output([directory / "python", "-c", INTROSPECTION_SCRIPT, package], env=environment)
    )

    fake = gpu.create_tensorrt_module(version, gpu.CudaRuntime())
    owners = {name: getattr(fake, name) for name in list_public_names(fake)}
    checked_count = 0
    for owner_name, owner in {**owners, "Severity": fake.ILogger.Severity}.items():
        constructor = ["__init__"] if owner_name in ("Builder", "OnnxParser", "Runtime") else []
        for name in list_public_names(owner) + constructor:
            assert name in real[owner_name], f"{owner_name}.{name}"
            if inspect.isfunction(getattr(owner, name)):
                parameters = list_parameters(getattr(owner, name))
                overloads = list(iter_overloads(real[owner_name][name], name))
                assert any(
                    names[: len(parameters)] == parameters and required_count <= len(parameters)
                    for names, required_count in overloads
                ), overloads
                checked_count += 1
    assert checked_count > 30

    # The builder branches on which of these exist, so the fake must also omit those that TensorRT omits.
    creation_flags = {flag.name: flag.value for flag in fake.NetworkDefinitionCreationFlag}
    assert {
        name: value
        for name, value in real["NetworkDefinitionCreationFlag"].items()
        if name in ("EXPLICIT_BATCH", "STRONGLY_TYPED")
    } == creation_flags
    assert ("FP16" in real["BuilderFlag"]) == hasattr(fake.BuilderFlag, "FP16")


def test_cuda_fake_matches_real_api():
    real = pytest.importorskip("cuda.bindings.runtime")
    for name in list_public_names(gpu.CudaRuntime):
        fake_member = getattr(gpu.CudaRuntime, name)
        real_member = getattr(real, name)
        if inspect.isfunction(fake_member):
            assert list_parameters(fake_member) == list_parameters(real_member)
        elif isinstance(fake_member, enum.EnumMeta):
            assert set(list_public_names(fake_member)) <= set(dir(real_member))
        else:
            assert fake_member == real_member


def test_picamera2_fake_matches_real_api(get_prepared_directory):
    source = ast.parse((get_prepared_directory("EDGEFER_VENDOR") / "picamera2" / "picamera2.py").read_text())
    (real,) = (node for node in source.body if getattr(node, "name", "") == "Picamera2")
    methods = {node.name: [arg.arg for arg in node.args.args[1:]] for node in real.body if hasattr(node, "args")}
    fake = cameras.create_picamera2_driver(np.zeros((2, 2, 3)))
    for name, method in inspect.getmembers(fake, inspect.isfunction):
        assert methods[name][: len(list_parameters(method))] == list_parameters(method)
