"""Imported by the fork server alone: all that each run would otherwise load for itself."""

import atexit
import gc
import importlib
import os

_MODULES = (
    "segexp.runs.run",
    "torch._dynamo",  # the first optimiser asks for it
    "matplotlib.backends.backend_agg",
    "matplotlib.backends.backend_pdf",
    "pandas",
)

for module in _MODULES:
    importlib.import_module(module)
# Otherwise each run's collector walks, and so copies, all these objects.
gc.freeze()
atexit.register(os._exit, 0)  # unloading all this would outlast the study by a second
