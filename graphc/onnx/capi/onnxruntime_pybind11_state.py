"""ONNX Runtime's exceptions, as the classes that catch what a session raises in their place."""

from graphc.errors import DeviceError, FormatError, GraphcError
from graphc.importing.refusals import UnsupportedError

Fail = InvalidArgument = RuntimeException = GraphcError
InvalidGraph = InvalidProtobuf = FormatError
EPFail = DeviceError
NoSuchFile = FileNotFoundError
NotImplemented = UnsupportedError
