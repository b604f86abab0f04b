# Shared by the board installers. PREFIX, BIN and PYTHON may be set in the environment.
PREFIX=${PREFIX:-/opt/edgefer}
BIN=${BIN:-/usr/local/bin}
PYTHON=${PYTHON:-/usr/bin/python3}
CHECKOUT=$(cd "$(dirname "$0")/.." && pwd)

exit_with_error() {
    echo "edgefer: $*" >&2
    exit 1
}

has_python_module() {
    "$PYTHON" -c "import $1" 2>/dev/null
}

apt_install() {
    [ "$(id -u)" = 0 ] || exit_with_error "This installs system packages. Run it with sudo."
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        gcc libc6-dev python3-dev python3-numpy python3-tk python3-venv "$@"
}

# The environment includes the system's packages. pip does not install OpenCV, and NumPy is pinned to the
# system's version, which the board's OpenCV, TensorRT and Picamera2 were built against. Arguments: extra packages.
install_edgefer() {
    has_python_module cv2 || apt_install python3-opencv
    "$PYTHON" -m venv --system-site-packages "$PREFIX"
    "$PREFIX/bin/python" -m pip install -q --upgrade pip
    "$PREFIX/bin/python" -m pip install -q --no-deps --force-reinstall "$CHECKOUT"
    "$PYTHON" "$CHECKOUT/deploy/numpy_constraint.py" > "$PREFIX/constraints.txt"
    "$PREFIX/bin/python" -I -c "
from importlib.metadata import requires
print(*(line for line in requires('edgefer') if not line.startswith('opencv')), sep='\n')" > "$PREFIX/requirements.txt"
    "$PREFIX/bin/python" -m pip install -q --prefer-binary --no-warn-conflicts \
        -c "$PREFIX/constraints.txt" -r "$PREFIX/requirements.txt" scikit-image flask prometheus-client waitress "$@"
    ln -sf "$PREFIX/bin/edgefer" "$BIN/edgefer"
    "$BIN/edgefer" doctor
}
