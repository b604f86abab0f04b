#!/bin/sh
# Installs edgefer on JetPack 5, 6 or 7, keeping JetPack's OpenCV and TensorRT. Run: sudo deploy/install-jetson.sh
set -eu
. "$(dirname "$0")/common.sh"

RELEASE_FILE=${RELEASE_FILE:-/etc/nv_tegra_release}
[ -r "$RELEASE_FILE" ] || exit_with_error "$RELEASE_FILE is missing, so this is not a Jetson. On a Pi, run install-pi.sh."

# cuda-python must be of the same major version as JetPack's CUDA.
case $(sed -n '1s/^# R\([0-9]*\).*/\1/p' "$RELEASE_FILE") in
    35) cuda="cuda-python==11.8.2" ;;
    36) cuda="cuda-bindings>=12.8,<13" ;;
    38 | 39) cuda="cuda-bindings>=13,<14" ;;
    *) exit_with_error "$RELEASE_FILE names a release that is not JetPack 5, 6 or 7. Flash one of those." ;;
esac

if has_python_module tensorrt; then apt_install; else apt_install python3-libnvinfer; fi
# The CPU and GPU builds of ONNX Runtime share one directory, so an installed one is kept.
if has_python_module onnxruntime; then
    install_edgefer "$cuda" "onnx>=1.14"
else
    install_edgefer "$cuda" "onnx>=1.14" "onnxruntime>=1.17"
fi
