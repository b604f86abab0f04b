"""Print the pip constraint that keeps the system's NumPy."""

import numpy

# JetPack 5 and 6 have a NumPy older than LiteRT requires. There, 1.23 goes into edgefer's environment alone:
# it runs modules built for older ones, and still has the np.bool that TensorRT 8.5.2 uses.
is_too_old = tuple(map(int, numpy.__version__.split(".")[:2])) < (1, 23)
print("numpy==1.23.5" if is_too_old else f"numpy=={numpy.__version__}")
