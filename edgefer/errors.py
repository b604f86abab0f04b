"""The exception hierarchy. Each message is one line that names the cause and the remedy."""


class EdgeferError(Exception):
    """Base class of every exception that edgefer raises deliberately."""


class InputError(EdgeferError, ValueError):
    """A frame, file, option or data set is invalid."""


class SourceError(EdgeferError):
    """A camera, video or image cannot be opened, or failed while it was read."""


class EngineError(EdgeferError):
    """A model file, its manifest or its back end failed."""


class OutputError(EdgeferError):
    """An output cannot be written."""


class ExportError(EdgeferError):
    """A model cannot be converted, or the converted model's outputs differ from the source's."""


class IncompatiblePlanError(EngineError):
    """A TensorRT plan was built for another GPU or TensorRT version."""


class NoAcceleratorError(EngineError):
    """The GPU, Edge TPU or vendor library that a model requires is missing."""


class DeliveryError(EdgeferError):
    """A broker or webhook has not acknowledged a message."""
