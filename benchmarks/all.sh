#!/bin/sh
# all.sh DATA: remakes every figure in the docs, in about an hour. Use a quiet machine that .ci/run has prepared,
# with EDGEFER_SHARED set and `pip install --no-deps openvino` done. DATA holds the unpacked data sets.
set -eu
here=$(dirname "$0")
for script in speed instructions gpu footprint faults delivery_soak perception hub_load; do python "$here/$script.py"; done
for script in commands detection expressions false_alerts head_pose fine_tuning zoo; do python "$here/$script.py" "$1"; done
