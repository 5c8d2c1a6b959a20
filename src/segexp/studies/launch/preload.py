"""Imported by the fork server alone: all that each run would otherwise load for itself."""

import atexit
import importlib
import os
import signal

_MODULES = (
    "segexp.runs.run",
    "torch._dynamo",  # the first optimiser asks for it
    "matplotlib.backends.backend_agg",
    "matplotlib.backends.backend_pdf",
    "pandas",
)

signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the study to answer
# A process must have started neither CUDA nor a pool of threads when it forks.
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", OMP_NUM_THREADS="1")
for module in _MODULES:
    importlib.import_module(module)
atexit.register(os._exit, 0)  # unloading all this would outlast the study by a second
