"""Random numbers as a hash of a node's salt, the number of the draw and the element's place.

No element depends on another, so any threads on any target give the same values. The formulas take TIR expressions
or numpy arrays, each with the function that makes its uint32 constants.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import onnx

UNIFORM, NORMAL = ("RandomUniform", "RandomUniformLike"), ("RandomNormal", "RandomNormalLike")
OPERATORS = (*UNIFORM, *NORMAL, "Bernoulli", "Multinomial")
FRACTION_BITS = 24  # all that a float32 below 1 holds

Word = Any
MakeWord = Callable[[int], Word]


def seed_of(node: onnx.NodeProto) -> float | None:
    return next((attribute.f for attribute in node.attribute if attribute.name == "seed"), None)


def salt_of(node: onnx.NodeProto, use: int) -> int:
    """`use` tells apart the several numbers that one element may need."""
    seed = seed_of(node)
    text = repr((node.output[0] if seed is None else seed, use))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def random_bits(place: Word, draw: tuple[Word, Word], salt: int, word: MakeWord) -> Word:
    """A whole number below two to the power `FRACTION_BITS`."""
    first = _scramble(draw[0] ^ word(salt % 2**32), word)
    second = _scramble(draw[1] ^ word(salt >> 32) ^ first, word)
    return _scramble(_scramble(place + first, word) ^ second, word) >> word(32 - FRACTION_BITS)


def _scramble(x: Word, word: MakeWord) -> Word:
    """A permutation in which each bit of the input flips each bit of the result half of the time."""
    x = (x ^ (x >> word(16))) * word(0x7FEB352D)
    x = (x ^ (x >> word(15))) * word(0x846CA68B)
    return x ^ (x >> word(16))
