"""Variations of the data, so that a small set is not learnt by heart. The original answers any input."""

from collections.abc import Iterator

import numpy as np

from sparsec.frontend.onnx.source import Source
from sparsec.tools.compression.data import Data
from sparsec.tools.compression.export import narrowed_tables
from sparsec.tools.pruning.rows import padding_mask
from sparsec.verify.reference import Feeds

_VARIED_SHARE = 0.6  # of the examples
_SWAPPED_TOKENS = 0.2
_LARGEST_SHIFT = 0.15  # of an image's side
_NOISE = 0.3  # of a feature's spread


class Variety:
    def __init__(self, source: Source, data: Data, size: int) -> None:
        self._data, self._size, self._random = data, size, np.random.default_rng(0)
        self._vocabularies = _vocabularies(source)
        some = data.examples[:2000]
        self._tokens = {
            name: np.concatenate([each.feeds[name].ravel() for each in some]) for name in self._vocabularies
        }

    def batches(self) -> Iterator[tuple[Feeds, int]]:
        """Without end, each with its size."""
        while True:
            order = self._random.permutation(len(self._data.examples))
            groups = Data([self._data.examples[at] for at in order], self._data.batch, self._data.padded).grouped(
                self._size
            )
            for at in self._random.permutation(len(groups)):
                feeds = self._data.joined(groups[at])
                yield {name: self._varied(name, feeds) for name in feeds}, sum(each.size for each in groups[at])

    def _varied(self, name: str, feeds: Feeds) -> np.ndarray:
        array, mask, random = feeds[name], padding_mask(feeds), self._random
        if not array.size or array.ndim < 2 or name == mask:
            return array
        chosen = (random.random(len(array)) < _VARIED_SHARE).reshape(-1, *[1] * (array.ndim - 1))
        if name in self._vocabularies and array.ndim == 2:
            real = feeds[mask] != 0 if mask and feeds[mask].shape == array.shape else np.ones(array.shape, bool)
            inner = np.pad(real[:, :-2] & real[:, 2:], ((0, 0), (1, 1)))[:, : array.shape[1]]  # the ends mark the text
            seen, rare = (
                random.choice(self._tokens[name], array.shape),
                random.integers(self._vocabularies[name], size=array.shape),
            )
            marks = np.isin(seen, array[:, 0]) | np.isin(seen, array[real & ~inner])
            others = np.where(marks | (random.random(array.shape) < 0.5), rare, seen)
            return np.where(chosen & inner & (random.random(array.shape) < _SWAPPED_TOKENS), others, array).astype(
                array.dtype
            )
        if array.dtype.kind != "f":
            return array
        if array.ndim == 4:
            return np.stack([self._moved(image) for image in array])
        noise = _NOISE * array.std(axis=0) * random.standard_normal(array.shape)
        return np.where(chosen, array + noise, array).astype(array.dtype)

    def _moved(self, image: np.ndarray) -> np.ndarray:
        """Shifted, zoomed, and perhaps mirrored. The shortest axis is taken for the channels."""
        random, axes = self._random, [axis for axis in range(3) if axis != np.argmin(image.shape)]
        zoom = random.uniform(1 - 2 * _LARGEST_SHIFT, 1)
        for axis in axes:
            size = image.shape[axis]
            start = random.uniform(0, 1 - zoom) * size
            places = np.linspace(start, start + zoom * size - 1, size).clip(0, size - 1)
            places = places[::-1] if axis == axes[-1] and random.random() < 0.5 else places
            share = np.expand_dims((places % 1).astype(image.dtype), [other for other in range(3) if other != axis])
            low, high = (image.take(pick(places).astype(int), axis) for pick in (np.floor, np.ceil))
            image = low + share * (high - low)
        return image


def _vocabularies(source: Source) -> dict[str, int]:
    """The inputs that pick the rows of a large table, but for positions, with the number of rows."""
    origins, tables, found = {port.name: port.name for port in source.inputs}, narrowed_tables(source), {}
    for node in source.nodes:
        if node.op_type in ("Cast", "Reshape", "Identity") and node.input[0] in origins:
            origins[node.output[0]] = origins[node.input[0]]
        elif node.op_type == "Gather" and node.input[0] in tables and node.input[1] in origins:
            found[origins[node.input[1]]] = source.constants[node.input[0]].shape[0]
    return {name: rows for name, rows in found.items() if "position" not in name}
