"""One back end for each type of device."""

from sb3_safe.engine.backends.base import Backend
from sb3_safe.engine.backends.cpu import CpuBackend
from sb3_safe.engine.backends.cuda_graph import CudaGraphBackend

BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "cuda": CudaGraphBackend}
