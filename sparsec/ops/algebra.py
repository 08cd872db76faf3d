"""Algorithms of many dependent steps, which would be slow as a loop of formulas."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Determinant:
    """From [count, side, side] to [count]."""


@dataclass(frozen=True)
class Butterflies:
    """The Fourier transform of each column of [2, length, columns], whose length is a power of two.

    Its arguments are that tensor, the length's logarithm, and [2, any]: at least the first half of the roots of unity.
    Real parts come before imaginary ones. The result is the first of two such tensors, the other being spare room.
    """
