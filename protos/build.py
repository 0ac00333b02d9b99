"""Compile the .proto files into the descriptor set that the server ships, so that installing it needs no protoc."""

import sys
from pathlib import Path

from grpc_tools import protoc

SOURCES = Path(__file__).parent
DESCRIPTORS = SOURCES.parent / "server" / "trunkline_server" / "protos" / "descriptors.binpb"


def build(target: Path) -> int:
    files = sorted(path.name for path in SOURCES.glob("*.proto"))
    return protoc.main(["protoc", f"-I{SOURCES}", "--include_imports", f"--descriptor_set_out={target}", *files])


if __name__ == "__main__":
    sys.exit(build(DESCRIPTORS))
