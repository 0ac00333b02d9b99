"""The messages of `protos/*.proto`.

They live in a pool of their own: tritonclient, KServe and MLServer each claim the package `inference` in protobuf's
default pool, and two such claims in one process fail at import.
"""

from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

POOL = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString((files(__name__) / "descriptors.binpb").read_bytes()).file:
    POOL.Add(_file)


def message_class(full_name: str) -> Any:
    """Return the class of a message such as "inference.ModelConfig"."""
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(full_name))
