#!/bin/sh
# Tests and times plans on TensorRT 8.5.2 and Python 3.8, which are JetPack 5's versions, on any NVIDIA GPU up to Hopper.
# Usage: benchmarks/tensorrt.sh [OPTIONS OF tensorrt_check.py]
#   TENSORRT_PYTHON  an interpreter that has edgefer and TensorRT. Default: one that is installed in build/tensorrt.
#   TORCH_PYTHON     an interpreter that has edgefer and PyTorch for CUDA. Default: python.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)

if [ -z "${TENSORRT_PYTHON:-}" ]; then
    prefix=$checkout/build/tensorrt
    TENSORRT_PYTHON=$prefix/bin/python
    if [ ! -x "$TENSORRT_PYTHON" ]; then
        if command -v micromamba > /dev/null; then
            micromamba create -q -y -p "$prefix" -c conda-forge python=3.8 pip
        elif command -v python3.8 > /dev/null; then
            python3.8 -m venv "$prefix"
        else
            echo "TensorRT 8.5.2 needs Python 3.8. Install python3.8 or micromamba, or set TENSORRT_PYTHON." >&2
            exit 1
        fi
    fi
    # TensorRT's plugin library links cuDNN 8, but its wheel would accept cuDNN 9.
    "$TENSORRT_PYTHON" -m pip install -q --only-binary :all: \
        tensorrt==8.5.2.2 cuda-python==11.8.2 nvidia-cudnn-cu11==8.6.0.163 nvidia-cublas-cu11==11.11.3.6
    "$TENSORRT_PYTHON" -m pip install -q -e "$checkout[onnx,serve,test]"
fi

export CUDA_MODULE_LOADING=LAZY OPENBLAS_NUM_THREADS=1
exec "$TENSORRT_PYTHON" "$checkout/benchmarks/tensorrt_check.py" --torch-python "${TORCH_PYTHON:-python}" "$@"
