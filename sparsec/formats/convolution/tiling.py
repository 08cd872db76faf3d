"""A tile of output pixels, and where each tap finds its inputs once they are staged in the L1 cache."""

from dataclasses import dataclass
from math import gcd

import numpy as np

Pair = tuple[int, int]  # down, across


@dataclass(frozen=True)
class Window:
    size: Pair
    strides: Pair = (1, 1)
    dilations: Pair = (1, 1)

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]


@dataclass(frozen=True)
class Tiling:
    """A tile is `vectors` registers of pixels. In a tall tile they lie one under another, in a wide one end to end.

    A channel is staged as lines of aligned vectors, one for each column of the window and each phase of the vertical
    stride. In a tall tile, the taps of a column read the same line, each a few vectors further on. A narrow image
    fills the lanes with several strips side by side, each from its own place in the batch.
    """

    window: Window
    lanes: int
    vectors: int
    strips: int = 1
    tall: bool = True

    @property
    def strip_width(self) -> int:
        return self.lanes // self.strips

    @property
    def extent(self) -> Pair:
        """Of one strip, in output pixels."""
        return (self.vectors, self.strip_width) if self.tall else (1, self.vectors * self.strip_width)

    @property
    def reach(self) -> Pair:
        """Of one strip, in input pixels."""
        window = self.window
        axes = zip(self.extent, window.strides, window.size, window.dilations, strict=True)
        rows, columns = ((count - 1) * stride + (taps - 1) * step + 1 for count, stride, taps, step in axes)
        return rows, columns

    @property
    def lines(self) -> int:
        """For one column of the window. Line n starts at the row of the window's nth tap."""
        return min(self.window.size[0], self._period)

    @property
    def line_length(self) -> int:
        return self.vectors + (self.window.size[0] - 1) // self._period * self._advance

    @property
    def channel_vectors(self) -> int:
        return self.window.size[1] * self.lines * self.line_length

    def staged_vectors(self, channels: int) -> int:
        """The channels follow a line of zeros, which padding entries read."""
        return self.vectors + channels * self.channel_vectors

    def places(self, channels: int) -> np.ndarray:
        """For each channel and tap, in a weight row's order, the first of the staged vectors that it multiplies."""
        channel, down, across = np.indices((channels, *self.window.size)).reshape(3, -1)
        line = across * self.lines + down % self._period
        within = line * self.line_length + down // self._period * self._advance
        return self.vectors + channel * self.channel_vectors + within

    @property
    def _advance(self) -> int:
        """Vectors from one tap of a line to the next."""
        return self.window.dilations[0] // gcd(self.window.strides[0], self.window.dilations[0])

    @property
    def _period(self) -> int:
        """Taps this many rows of the window apart share a line."""
        if not self.tall or self._advance >= self.vectors:
            return self.window.size[0]
        return self.window.strides[0] // gcd(self.window.strides[0], self.window.dilations[0])
