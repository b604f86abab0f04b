"""A fake Edge TPU library and a fake Edge TPU compiler."""

import os
import subprocess
import sys
from types import SimpleNamespace

from edgefer.engines.litert import import_interpreter
from edgefer.metadata.artifacts import WEIGHTS_DIRECTORY
from support.helpers import copy_model, write_program

# The fake compiler appends this name to the flatbuffer. In a real compiled model, it names the only operator.
CUSTOM_OPERATOR = b"edgetpu-custom-op"

# The entry points of a TFLite delegate library. This delegate claims no operation, so the CPU computes real results.
DELEGATE_SOURCE = r"""
#include <signal.h>
#include <stdlib.h>
static int prepare(void *context, void *self) { %(prepare)s return 0; }
static void *delegate[8] = {0, (void *)prepare};
void *tflite_plugin_create_delegate(char **keys, char **values, size_t count, void *report) {
    %(create)s return delegate;
}
void tflite_plugin_destroy_delegate(void *unused) {}
"""
FAULTS = {
    None: {},
    "unplugged": {"create": "return 0;"},
    "mismatched": {"prepare": "raise(SIGSEGV);"},
    "usb error": {"create": "abort();"},
}

COMPILER_SOURCE = """#!{python}
import pathlib, sys
source = pathlib.Path(sys.argv[-1])
directory = pathlib.Path(sys.argv[sys.argv.index("--out_dir") + 1])
(directory / (source.stem + "_edgetpu.tflite")).write_bytes(source.read_bytes() + b"edgetpu-custom-op")
print("Edge TPU Compiler version 16.0.384591198\\nModel compiled successfully in 96 ms.")
if "--show_operations" in sys.argv:
    print("Operator                       Count      Status\\n\\n{table}")
sys.exit({status})
"""


def install_library(monkeypatch, directory, compiler, fault=None):
    """Build the fake library with a key of `FAULTS`, and install it for this process and its subprocesses."""
    library = directory / "libedgetpu.so.1"
    source = DELEGATE_SOURCE % {"prepare": "", "create": "", **FAULTS[fault]}
    subprocess.run([compiler, "-shared", "-fPIC", "-xc", "-", "-o", library], input=source.encode(), check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(directory), os.pathsep)
    monkeypatch.setattr("edgefer.engines.edgetpu.DELEGATE_LIBRARY", str(library))
    runtime = import_interpreter()

    class Interpreter(runtime.Interpreter):
        def __init__(self, model_content, experimental_delegates=(), **options):
            self.has_unresolved_operator = CUSTOM_OPERATOR in model_content and not experimental_delegates
            super().__init__(model_content=model_content, experimental_delegates=experimental_delegates, **options)

        def allocate_tensors(self):
            if self.has_unresolved_operator:
                raise RuntimeError("Encountered unresolved custom op: edgetpu-custom-op.")
            super().allocate_tensors()

    fake_runtime = SimpleNamespace(Interpreter=Interpreter)
    monkeypatch.setattr("edgefer.engines.litert.import_interpreter", lambda: fake_runtime)


def copy_compiled_model(name):
    """Copy the bundled model `name` as the fake compiler would write it, and return its path."""
    content = (WEIGHTS_DIRECTORY / f"{name}.tflite").read_bytes() + CUSTOM_OPERATOR
    return copy_model(f"{name}.tflite", f"{name}_edgetpu.tflite", content)


def install_compiler(monkeypatch, directory, operations, status=0):
    """Put a fake compiler on PATH. It prints `operations`, rows of name, count and result, and exits with `status`."""
    table = "\\n".join(f"{name:31}{count:<11}{result}" for name, count, result in operations)
    write_program(
        directory, "edgetpu_compiler", COMPILER_SOURCE.format(python=sys.executable, table=table, status=status)
    )
    monkeypatch.setenv("PATH", str(directory), os.pathsep)
