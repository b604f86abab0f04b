#!/bin/sh
# usage: export/ship.sh NAME[=CHECKPOINT]...
# Exports edgefer/weights/NAME.pt to the bundled TFLite and ONNX files, calibrated on data/fer2013 or data/photos.
# With CHECKPOINT, that file first replaces NAME.pt under the model name NAME, as in
#   export/ship.sh nano=runs/nano-round4/nano-round4.pt trivit=runs/trivit-round2/trivit-round2.pt
# Run it in the checkout. A follower is calibrated on the finder's proposals, so name the finder first.
set -eu
for argument; do
    name=${argument%%=*}
    checkpoint=edgefer/weights/$name.pt
    if [ "$argument" != "$name" ]; then
        python - "${argument#*=}" "$checkpoint" "$name" <<'PYTHON'
import sys

import torch

source, destination, name = sys.argv[1:]
content = torch.load(source, weights_only=True)
if content["architecture"] != name:
    sys.exit(f"{source} has the architecture {content['architecture']}, not {name}.")
content["spec"]["name"] = name
torch.save(content, destination)
PYTHON
    fi
    case $name in
        face*) calibration=data/photos ;;
        *) calibration=data/fer2013 ;;
    esac
    for format in tflite onnx; do
        edgefer export "$checkpoint" --calibration "$calibration" --output "edgefer/weights/$name.$format" --overwrite
    done
done
