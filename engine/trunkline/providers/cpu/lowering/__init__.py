"""Which nodes the CPU runs in generated code, and with which kernels. Importing registers every module here."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
