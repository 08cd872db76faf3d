"""The second half of a transposed convolution, which is all of Col2Im."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SumWindows:
    """From [batch, channels, *window, *places] to [batch, channels, *image]: each place adds its window to the image.

    Its arguments are that tensor, and how much is cut off at the start of each axis.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
