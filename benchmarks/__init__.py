"""Benchmarks against ONNX Runtime and OpenVINO. Importing the package keeps every library's telemetry off."""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# OpenVINO reports every import unless this package is missing; its own opt-out would edit the user's home folder.
sys.modules["openvino_telemetry"] = None
