"""Kernels, written in TIR."""
