"""The engine's exceptions, under ONNX Runtime's names."""


class TrunklineError(Exception):
    """Base of every error that the engine raises on purpose. Its text is safe to show to a caller."""


class Fail(TrunklineError):
    """A run or a load failed for a reason that is not the caller's arguments."""


class InvalidArgument(TrunklineError, ValueError):
    """An input has the wrong name, type, shape or values."""


class InvalidGraph(Fail):
    """The model is well-formed protobuf but not a valid ONNX graph."""


class InvalidProtobuf(Fail):
    """The file is not an ONNX model."""


class NoSuchFile(Fail):
    """The model, or its external data, does not exist."""


class NotImplemented(Fail):
    """The model uses operators or features that the engine lacks."""


class Terminated(Fail):
    """`RunOptions.terminate` was set."""


class ResourceExhausted(Fail):
    """A run asked for more memory or iterations than it may have."""
