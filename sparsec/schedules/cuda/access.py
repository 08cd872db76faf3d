"""How a product reads its input and writes its result. A convolution is a product whose tokens are output pixels."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from sparsec.epilogues import Step
from sparsec.schedules import tir
from sparsec.schedules.cpu.default.evaluate import hold, unnest
from sparsec.schedules.cuda import device
from sparsec.schedules.cuda.device import Array, split, wide
from sparsec.schedules.tir import Expr, Index


@dataclass(frozen=True)
class Window:
    """A convolution's geometry. In the last three, None stands for a size that is an argument of the function."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int
    image: tuple[Any, ...]
    result: tuple[Any, ...]
    pads: tuple[Any, ...]  # at the beginning of each axis


@dataclass(frozen=True)
class Source:
    array: Array
    tokens: Expr
    inputs: int
    window: Window | None = None

    def read(self, token: Expr, column: Expr, group: Index = 0) -> Expr:
        """Zero beyond the last token, the last input and the image's border."""
        inside = tirx.all(token < self.tokens, column < self.inputs)
        if self.window is None:
            return device.guarded(inside, lambda: self.array.floats(wide(token) * self.inputs + column)[0])
        window, offset, stride = self.window, 0, 1
        for axis in reversed(range(len(window.size))):
            token, pixel = split(token, window.result[axis])
            column, tap = split(column, window.size[axis])
            place = tir.let(pixel * window.strides[axis] + tap * window.dilations[axis] - window.pads[axis])
            inside = tirx.all(inside, place >= 0, place < window.image[axis])
            offset, stride = offset + place * stride, stride * window.image[axis]
        channels = self.inputs // math.prod(window.size)
        plane = (wide(token) * window.groups + group) * channels + column
        return device.guarded(inside, lambda: self.array.floats(plane * stride + offset)[0])


@dataclass(frozen=True)
class BoundStep:
    step: Step
    constants: tuple[Array, ...]
    operands: tuple[Array, ...]

    def apply(self, values: Sequence[Expr], feature: Expr, at: Expr) -> list[Expr]:
        """For consecutive features, the first of which lies at `at` in the result."""
        constants = [array.floats(feature, len(values)) for array in self.constants]
        operands = [array.floats(at, len(values)) for array in self.operands]
        return [
            hold(unnest(self.step.apply(hold(value), [each[i] for each in constants], [each[i] for each in operands])))
            for i, value in enumerate(values)
        ]


def bind_steps(function: tir.Function, steps: Sequence[Step], operand_dtypes: Sequence[str]) -> list[BoundStep]:
    """Declare the arguments that the steps read: all their operands, then all their constants."""
    dtypes = iter(operand_dtypes)
    operands = [[device.argument(function, "operand", next(dtypes)) for _ in range(step.operands)] for step in steps]
    constants = [[device.argument(function, "constant") for _ in step.constants] for step in steps]
    return [BoundStep(step, tuple(constants[i]), tuple(operands[i])) for i, step in enumerate(steps)]


@dataclass(frozen=True)
class Sink:
    """Applies the epilogue and stores: [token][output], or [image][output][pixel] if `pixels` is given."""

    array: Array
    tokens: Expr
    outputs: int
    steps: Sequence[BoundStep] = ()
    pixels: Index | None = None

    @property
    def width(self) -> int:
        """How many consecutive outputs `write` can take."""
        return 4 if self.pixels is None and self.outputs % 4 == 0 else 1

    @contextmanager
    def launch(self, tile: int, bands: Index, threads: int) -> Iterator[tuple[Expr, Expr, Expr]]:
        """A block for each panel of `tile` tokens and each band of outputs. Yields the panel, band and thread."""
        with device.launch(wide(device.blocks_of(self.tokens, tile)) * bands, threads) as (block, thread):
            yield *split(block, bands), thread

    def write(self, token: Expr, output: Expr, values: Sequence[Expr]) -> None:
        if self.pixels is None:
            at = tir.let(wide(token) * self.outputs + output)
        else:
            image, pixel = split(token, self.pixels)
            at = tir.let((wide(image) * self.outputs + output) * self.pixels + pixel)
        for step in self.steps:
            values = step.apply(values, output, at)
        self.array.store_floats(at, values)

    def drain(
        self,
        thread: Expr,
        threads: int,
        corner: tuple[Expr, Expr],
        shape: tuple[int, int],
        read: Callable[[Expr, Expr], Sequence[Expr]],
        width: int = 1,
        end: Expr | None = None,
    ) -> None:
        """Write a block's tile of (tokens, outputs), neighbouring threads to neighbouring addresses.

        The loop stays rolled, so the epilogue's code appears once. `end` is the output at which to stop.
        """
        with device.loop(thread, shape[0] * shape[1] // width, threads) as item:
            if self.pixels is None:
                token, column = split(item, shape[1] // width)
            else:
                column, token = split(item, shape[0])
            output = tir.let(corner[1] + column * width)
            with tir.when(tirx.all(corner[0] + token < self.tokens, output < (self.outputs if end is None else end))):
                self.write(tir.let(corner[0] + token), output, read(token, column * width))
