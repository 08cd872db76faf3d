"""The part of the GPU bundle that runs on the GPU's machine. It needs numpy and scipy, and no TVM."""
