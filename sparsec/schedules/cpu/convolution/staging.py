"""Copy the inputs of one strip of pixels into the L1 cache, as the aligned lines that a `Tiling` describes."""

from dataclasses import dataclass
from functools import partial

from tvm import tirx

from sparsec.formats.convolution.tiling import Tiling
from sparsec.schedules.cpu.convolution.edges import lanes_within, masked_load, within
from sparsec.schedules.tir import Expr, Function, Index, Pointer, either, kernel, let, loop, splat, view

MOST_SHUFFLED_STRIDE = 4
_UNROLLED_COLUMNS = 7


@kernel("stage_pixels")
def staging_routine(f: Function, tiling: Tiling) -> None:
    """(x, staged, channels, pitch, height, width, top, left): the strip's first window starts at (top, left).

    The channels are `pitch` pixels apart. With a height of 0, all is padding.
    """
    x, staged = f.pointer("x"), f.pointer("staged")
    strip = _Strip(tiling, x, staged, *f.integers("channels", "pitch", "height", "width", "top", "left"))
    if tiling.window.strides[1] > MOST_SHUFFLED_STRIDE:
        strip.stage_singly()
    elif tiling.tall:
        strip.stage_tall()
    else:
        strip.stage_wide()


@dataclass(frozen=True)
class _Strip:
    tiling: Tiling
    x: Pointer
    staged: Pointer
    channels: Expr
    pitch: Expr
    height: Expr
    width: Expr
    top: Expr
    left: Expr

    def stage_tall(self) -> None:
        """A column of the window has the same mask in every row."""
        columns = self.tiling.window.size[1]
        if columns <= _UNROLLED_COLUMNS:
            self._stage_columns(list(range(columns)))
        else:
            with loop(columns) as across:
                self._stage_columns([across])

    def stage_wide(self) -> None:
        tiling, span = self.tiling, self._span
        with loop(tiling.window.size[1]) as across, loop(tiling.lines) as line:
            row, column = let(self._row(line, 0)), let(self._column(across))
            width = let(tirx.Select(within(row, self.height), self.width, 0 * self.width))

            def copy(masks: list[Expr | None]) -> None:
                with loop(self.channels) as channel:
                    source, target = view(self._source(channel, row) + column), self._line(channel, across, line)
                    for number, mask in enumerate(masks):
                        target[number * tiling.lanes] = self._read(source + number * span, mask)

            def at_edge() -> None:
                copy([lanes_within(column + number * span, width, span) for number in range(tiling.vectors)])

            inside = tirx.And(column >= 0, column + tiling.vectors * span <= width)
            either(inside, partial(copy, [None] * tiling.vectors), at_edge)

    def stage_singly(self) -> None:
        """Pixels that are far apart are not worth a shuffle."""
        tiling, stride = self.tiling, self.tiling.window.strides[1]
        with loop(self.channels) as channel, loop(tiling.lines) as line, loop(tiling.line_length) as number:
            row = let(self._row(line, number if tiling.tall else 0))
            first = 0 if tiling.tall else number * tiling.strip_width
            with loop(tiling.window.size[1]) as across, loop(tiling.strip_width) as lane:
                column = let(self._column(across) + (first + lane) * stride)
                inside = tirx.And(within(row, self.height), within(column, self.width))
                value = tirx.if_then_else(inside, self._source(channel, row)[column], splat(0.0, 1))
                self._line(channel, across, line)[number * tiling.lanes + lane] = value

    def _stage_columns(self, columns: list[Index]) -> None:
        tiling = self.tiling
        starts = [let(self._column(across)) for across in columns]
        masks = [lanes_within(start, self.width, self._span) for start in starts]
        with loop(self.channels) as channel, loop(tiling.lines) as line, loop(tiling.line_length) as number:
            row = let(self._row(line, number))
            targets = [self._line(channel, across, line) + number * tiling.lanes for across in columns]

            def copy() -> None:
                for target, start, mask in zip(targets, starts, masks, strict=True):
                    target[0] = self._read(self._source(channel, row) + start, mask)

            def clear() -> None:
                for target in targets:
                    target[0] = splat(0.0, tiling.strip_width)

            either(within(row, self.height), copy, clear)

    @property
    def _span(self) -> int:
        """The input pixels that one vector is picked from."""
        return self.tiling.strip_width * self.tiling.window.strides[1]

    def _read(self, source: Pointer, mask: Expr | None) -> Expr:
        pixels, stride = self._span, self.tiling.window.strides[1]
        loaded = source.load(0, pixels) if mask is None else masked_load(source, mask)
        return loaded if stride == 1 else tirx.Shuffle([loaded], list(range(0, pixels, stride)))

    def _row(self, line: Index, number: Index) -> Expr:
        return self.top + line * self.tiling.window.dilations[0] + number * self.tiling.window.strides[0]

    def _column(self, across: Index) -> Expr:
        return self.left + across * self.tiling.window.dilations[1]

    def _source(self, channel: Expr, row: Expr) -> Pointer:
        return self.x + (channel * self.pitch + row * self.width)

    def _line(self, channel: Expr, across: Index, line: Index) -> Pointer:
        tiling = self.tiling
        number = channel * tiling.channel_vectors + (across * tiling.lines + line) * tiling.line_length
        return self.staged + number * tiling.lanes
