"""CUDA kernels in TIR, one family per file. `layer.py` joins them into the function that computes a layer."""
