"""The user's inputs as single examples with no padding, and batches of them that waste little."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparsec.errors import InputError
from sparsec.frontend.onnx.source import Port, Source
from sparsec.tools.pruning.rows import padding_mask
from sparsec.verify.reference import Feeds

FEWEST_EXAMPLES = 16
_MOST_IN_A_BATCH = 64
_LARGEST_EXAMPLE = 128  # so that a batch has a few images
_TEXTS_IN_A_CALL = 32


@dataclass(frozen=True)
class Example:
    feeds: Feeds  # each array keeps its batch axis
    label: int | None = None

    @property
    def size(self) -> int:
        """About how many rows it gives a layer."""
        first = next(iter(self.feeds.values()))
        if first.dtype.kind in "iu" and first.ndim < 3:
            return max(first.size, 1)
        return max(math.prod(first.shape[:1]) * min(math.prod(first.shape[1:-1]), _LARGEST_EXAMPLE), 1)


@dataclass(frozen=True)
class Data:
    examples: Sequence[Example]
    batch: int | None  # the examples in a call, if the model leaves no choice
    padded: tuple[str, ...]  # the inputs that a mask lets be padded along their second axis

    def part(self, start: int, end: int | None = None) -> "Data":
        return replace(self, examples=self.examples[start:end])

    def grouped(self, size: int) -> list[list[Example]]:
        """Examples of like length, whose sizes add up to about `size`."""
        groups: list[list[Example]] = []
        for example in sorted(self.examples, key=lambda example: (self._shapes(example), example.size)):
            last = groups[-1] if groups else []
            room = self.batch or min(math.ceil(size / example.size), _MOST_IN_A_BATCH)
            if last and len(last) < room and self._shapes(last[0]) == self._shapes(example):
                last.append(example)
            else:
                groups.append([example])
        return [group for group in groups if not self.batch or len(group) == self.batch]

    def batches(self, size: int) -> list[Feeds]:
        return [self.joined(group) for group in self.grouped(size)]

    def joined(self, examples: Sequence[Example]) -> Feeds:
        feeds = {}
        for name in examples[0].feeds:
            arrays = [example.feeds[name] for example in examples]
            if name in self.padded:
                length, rest = max(array.shape[1] for array in arrays), [(0, 0)] * (arrays[0].ndim - 2)
                arrays = [np.pad(array, [(0, 0), (0, length - array.shape[1]), *rest]) for array in arrays]
            feeds[name] = np.concatenate(arrays) if len(arrays) > 1 else arrays[0].copy()
        return feeds

    def _shapes(self, example: Example) -> tuple[tuple[int, ...], ...]:
        return tuple(array.shape[2 if name in self.padded else 1 :] for name, array in example.feeds.items())


def gather(
    source: Source, given: Sequence[Mapping[str, Any]], labels: np.ndarray | None = None, singly: bool = False
) -> tuple[Data, Feeds]:
    """The distinct examples, shuffled, and a usual call: the middle one of those given, if there are several.

    `singly` says that feeds of one example came from a file, and so tell nothing of how the model is called.
    """
    calls = [_checked(source, feeds, f"feed {at}" if len(given) > 1 else "the data") for at, feeds in enumerate(given)]
    if not calls:
        raise InputError(f"the data is empty; give at least {FEWEST_EXAMPLES} examples")
    firsts = {port.shape[0] if port.shape else None for port in source.inputs}
    fixed = {size for size in firsts if isinstance(size, int)}
    divisible = len(fixed) <= 1 and all(len({array.shape[:1] for array in feeds.values()}) == 1 for feeds in calls)
    divisible = divisible and all(array.ndim > 1 for array in calls[0].values())
    if not divisible and len(calls) == 1:
        shapes = ", ".join(f"{name} is {list(array.shape)}" for name, array in calls[0].items())
        raise InputError(f"the data must have one row of each input for each example, or be a list of feeds; {shapes}")
    padded = _padded(source, calls) if divisible else ()
    singles = [single for feeds in calls for single in (_singles(feeds, padded) if divisible else [feeds])]
    if labels is not None and len(labels) != len(singles):
        raise InputError(f"there are {len(labels)} labels for {len(singles)} examples")
    distinct = {
        digest(feeds): Example(feeds, None if labels is None else labels[at]) for at, feeds in enumerate(singles)
    }
    examples = list(distinct.values())
    data = Data(examples, min(fixed, default=None) if divisible else 1, padded)
    if len(examples) < (fewest := max(FEWEST_EXAMPLES, 4 * (data.batch or 1))):
        raise InputError(
            f"too little data: {len(examples)} distinct examples, where {fewest} are the least, and hundreds are better"
        )
    np.random.default_rng(0).shuffle(examples)
    if len(calls) > 1 and not data.batch and not (singly and len(calls) == len(singles)):
        return data, sorted(calls, key=lambda feeds: sum(array.size for array in feeds.values()))[len(calls) // 2]
    is_image = any(array.ndim > 3 and array.size for array in calls[0].values())
    usual = replace(data, batch=data.batch or (1 if is_image else _TEXTS_IN_A_CALL))
    groups = usual.grouped(1) or data.grouped(1 << 20)
    return data, data.joined(groups[len(groups) // 2])


def digest(feeds: Feeds) -> bytes:
    hashed = hashlib.blake2b(digest_size=16)
    for name, array in feeds.items():
        hashed.update(repr((name, array.shape)).encode() + array.tobytes())
    return hashed.digest()


def _checked(source: Source, feeds: Mapping[str, Any], what: str) -> Feeds:
    names = [port.name for port in source.inputs]
    if not isinstance(feeds, Mapping):
        raise InputError(f"{what} must be a dict with an array for each of {names}, not {type(feeds).__name__}")
    if set(feeds) != set(names):
        raise InputError(f"{what} has the keys {list(feeds)}, but the model's inputs are {names}")
    return {port.name: _array(port, feeds[port.name], f"{port.name!r} in {what}") for port in source.inputs}


def _array(port: Port, value: Any, what: str) -> np.ndarray:
    try:
        given = np.asarray(value)
        with np.errstate(all="ignore"):
            array = given.astype(port.dtype, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{what} is not an array of numbers: {error}") from error
    if any(each.dtype.kind == "f" and not np.isfinite(each).all() for each in (given, array)):
        raise InputError(f"{what} holds NaN or infinity; leave those examples out")
    if given.dtype.kind == "f" and array.dtype.kind in "iub" and (array != given).any():
        raise InputError(f"{what} holds fractions, but the model takes {port.dtype}")
    if port.shape is None:
        return array
    array = array[None] if array.ndim == len(port.shape) - 1 and array.ndim else array
    sizes = zip(port.shape[1:], array.shape[1:], strict=False)
    if array.ndim != len(port.shape) or any(isinstance(wanted, int) and wanted != size for wanted, size in sizes):
        raise InputError(f"{what} has the shape {list(given.shape)}, but the model takes {list(port.shape)}")
    return array


def _padded(source: Source, calls: Sequence[Feeds]) -> tuple[str, ...]:
    mask = padding_mask(calls[0])
    varying = [port.name for port in source.inputs if port.shape and not isinstance(port.shape[1], int)]
    alike = all(feeds[name].shape[1] == feeds[mask].shape[1] for feeds in calls for name in varying) if mask else False
    return (mask, *(name for name in varying if name != mask)) if mask and mask in varying and alike else ()


def _singles(feeds: Feeds, padded: Sequence[str]) -> Iterator[Feeds]:
    count = len(next(iter(feeds.values())))
    lengths: Iterable[int | None] = [None] * count
    if padded:  # the mask comes first
        real = feeds[padded[0]] != 0
        lengths = real.shape[1] - real[:, ::-1].argmax(axis=1)
    for at, length in enumerate(lengths):
        yield {
            name: array[at : at + 1, :length] if name in padded else array[at : at + 1] for name, array in feeds.items()
        }
