"""Runs graphs on NVIDIA GPUs. Importing this needs neither a GPU nor the packages of the `cuda` extra."""

from trunkline.providers.cuda.provider import CudaProvider

__all__ = ["CudaProvider"]
