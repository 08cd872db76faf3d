"""Build for an NVIDIA GPU. Functions run on the host, and launch kernels from a fatbin that the library embeds."""

from sparsec.backend.cuda.generator import CudaGenerator

__all__ = ["CudaGenerator"]
