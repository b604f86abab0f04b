#!/bin/sh
# Installs edgefer on 64-bit Raspberry Pi OS, keeping its OpenCV, NumPy and Picamera2. Run: sudo deploy/install-pi.sh
set -eu
. "$(dirname "$0")/common.sh"

[ "$(getconf LONG_BIT)" = 64 ] || exit_with_error "LiteRT needs a 64-bit system. Flash the 64-bit Raspberry Pi OS."

apt_install
# Only Raspberry Pi's own archive has Picamera2. Plain Debian still gets USB and RTSP cameras.
if apt-cache show python3-picamera2 > /dev/null 2>&1; then
    apt_install python3-picamera2
else
    echo "edgefer: apt has no python3-picamera2, so csi:// cameras will not work." >&2
fi
install_edgefer
