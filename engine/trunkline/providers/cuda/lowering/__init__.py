"""Which nodes the GPU runs, and with which kernels. Importing registers them."""

from trunkline.providers.cuda.lowering import attention, movement, products
from trunkline.providers.cuda.lowering.registry import NATIVE, CudaLowering

__all__ = ["NATIVE", "CudaLowering", "attention", "movement", "products"]
