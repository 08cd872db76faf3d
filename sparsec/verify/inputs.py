"""Make up inputs that are valid for a model."""

import math
import re
from collections.abc import Callable

import ml_dtypes  # noqa: F401  teaches numpy the name "bfloat16"
import numpy as np

from sparsec.errors import InputError
from sparsec.frontend.onnx.source import Port, Source
from sparsec.verify import sizes
from sparsec.verify.sizes import Declared, Shapes
from sparsec.verify.uses import Uses

_MAX_ELEMENTS = 1 << 28


def generate_inputs(
    source: Source,
    shapes: Declared | None = None,
    *,
    seed: int = 0,
    trial: Callable[[dict[str, np.ndarray]], object] | None = None,
) -> dict[str, np.ndarray]:
    """Inputs of a typical request, with no padding: one item, of 128 tokens or 224 pixels a side.

    `shapes` gives some inputs' shapes, or some of their dimensions; the rest are made to agree. If `trial`, which
    runs the model, raises `InputError`, other sizes are tried.
    """
    uses = Uses(source)
    refusals = []
    for guess in sizes.guesses(uses, shapes or {}, sizes.TYPICAL):
        for mild in (False, True):
            feeds = fill(uses, guess, seed, padded=False, mild=mild)
            try:
                if trial:
                    trial(feeds)
                return feeds
            except InputError as error:
                refusals.append(error)
    raise InputError(f"no generated input suits the model, so pass real ones with --inputs ({refusals[0]})")


def fill(uses: Uses, shapes: Shapes, seed: int, *, padded: bool = True, mild: bool = False) -> dict[str, np.ndarray]:
    """`mild` values are positive floats and zero indices, for models that fail or give NaN on others."""
    if (elements := sum(map(math.prod, shapes.values()))) > _MAX_ELEMENTS:
        raise InputError(f"the inputs have {elements:,} elements, too many to generate; pass your own")
    random = np.random.default_rng(seed)
    # This operator reads a mask only as a count, and leaves the padded positions undefined.
    padded = padded and "GroupQueryAttention" not in uses.operators
    feeds = {}
    for port in uses.source.inputs:
        shape = shapes[port.name]
        if _is_mask(uses, port, shapes):
            values = _mask(shape, padded)
        elif port.dtype == "bool":
            values = random.random(shape) < 0.5 if math.prod(shape) > 1 else np.full(shape, seed % 2 == 0)
        elif np.dtype(port.dtype).kind in "iu":
            tested = uses.compared_with(port.name) if math.prod(shape) == 1 else []
            values = _integers(uses, port, shapes, random, mild)
            if tested and seed % 2 == mild:  # so that two runs take both ways, if the model allows
                values = np.full(shape, tested[0])
        else:
            values = random.uniform(0.1, 0.9, shape) if mild else random.standard_normal(shape, np.float32)
        feeds[port.name] = np.array(values, port.dtype, order="C")
    return feeds


def _is_mask(uses: Uses, port: Port, shapes: Shapes) -> bool:
    """By its name, or as integers that come with token ids and index nothing."""
    shape = shapes[port.name]
    if len(shape) < 2 or sizes.is_mask(port):
        return len(shape) >= 2
    if port.dtype not in ("int32", "int64", "bool") or uses.is_index(port.name) or "pos" in port.name.lower():
        return False
    return any(shapes[other.name] == shape and uses.table_rows(other.name) for other in uses.source.inputs)


def _mask(shape: tuple[int, ...], padded: bool) -> np.ndarray:
    """Padded on the right: the last item loses a third, and with several the first is whole."""
    items, length = shape[0], shape[-1]
    lost = np.linspace(length // 3 if padded else 0, 0, items).astype(int)[::-1]
    kept = (length - lost).reshape(-1, *[1] * (len(shape) - 1))
    return np.broadcast_to(np.arange(length) < kept, shape)


def _integers(uses: Uses, port: Port, shapes: Shapes, random: np.random.Generator, mild: bool) -> np.ndarray:
    shape, name = shapes[port.name], port.name.lower()
    rows = uses.table_rows(port.name)
    limits = np.iinfo(port.dtype)
    if shape and re.search("position|pos_ids", name):
        start = sizes.past_length(uses.source.inputs, shapes) or 0
        return np.broadcast_to(np.arange(start, start + shape[-1]) % (rows or limits.max), shape)
    if rows:
        return random.integers(0, min(rows, limits.max), shape)
    if len(shape) == 1 and (uses.is_lengths(port.name) or "len" in name):
        sequences = next((other for other in shapes.values() if len(other) > 1 and shape[0] in other[:2]), (1, 1))
        longest = sequences[1] if sequences[0] == shape[0] else sequences[0]
        return _mask((shape[0], longest), padded=True).sum(axis=1)
    if mild:
        return np.full(shape, 0 if uses.is_index(port.name) else 1)
    if limits.bits == 8:
        return random.integers(limits.min, limits.max, shape, endpoint=True)
    return random.integers(0, 2, shape) if uses.is_index(port.name) else random.integers(1, 5, shape)
