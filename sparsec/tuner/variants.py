"""Other schedule parameters for a format, tried once it has won a layer."""

from dataclasses import replace

from sparsec.formats import Format
from sparsec.formats.dense import Dense
from sparsec.formats.few_tokens.base import RowFormat
from sparsec.formats.hyb import Hyb
from sparsec.formats.interleaved import Interleaved
from sparsec.formats.n_of_m import NOfM
from sparsec.formats.sell import Sell
from sparsec.formats.tiled import Tiled

_TILE_MULTIPLE = 16  # of every block's width and every group's size


def variants_of(format: Format) -> list[Format]:
    if isinstance(format, RowFormat):
        return [replace(format, tallest=rows) for rows in (format.tallest // 2, format.tallest * 2)]
    if not isinstance(format, Dense | Hyb | NOfM | Tiled):
        return []
    tiles = {round(format.tile * factor / _TILE_MULTIPLE) * _TILE_MULTIPLE for factor in (0.5, 0.75, 1.25, 1.75)}
    tiles = {tile for tile in tiles if tile < 256 or not isinstance(format, Interleaved)}  # its indices are bytes
    variants: list[Format] = [replace(format, tile=tile) for tile in sorted(tiles - {0, format.tile})]
    if isinstance(format, Dense):
        variants.append(replace(format, height=10 - format.height))  # four rows or six
    elif isinstance(format, Sell | NOfM):
        variants.append(replace(format, height=format.height + 1))
    return variants
