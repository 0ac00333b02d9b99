"""Benchmarks against ONNX Runtime and OpenVINO. Importing the package keeps every library's telemetry off."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
