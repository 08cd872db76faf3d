"""Pairs of bfloat16 with fp32 sums, for processors that have such a dot product."""

from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import scipy.sparse
from tvm import tirx
from tvm.script.ir_builder import tirx as T

from sparsec.formats.words import Word
from sparsec.hardware import Cpu
from sparsec.schedules.cpu.encodings.encoding import Chunk, Encoding, Packer, side_by_side
from sparsec.schedules.cpu.encodings.widened import Widened, widened
from sparsec.schedules.cpu.integer.dot import as_type
from sparsec.schedules.tir import Expr, lanes_of, let, splat
from sparsec.sparsity.matrix import Matrix

_LARGEST = float(ml_dtypes.finfo(ml_dtypes.bfloat16).max)
# TVM's LLVM back end has no bfloat16 type, so the instruction is wrapped for it.
_DOT = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
define linkonce_odr <16 x float> @sparsec_dpbf16ps(<16 x float> %sums, <16 x i32> %inputs, <16 x i32> %weights) {
  %a = bitcast <16 x i32> %inputs to <32 x bfloat>
  %b = bitcast <16 x i32> %weights to <32 x bfloat>
  %result = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float> %sums, <32 x bfloat> %a, <32 x bfloat> %b)
  ret <16 x float> %result
}
"""


@dataclass(frozen=True)
class Bfloat16(Encoding):
    """It has the range of fp32, so it needs no scales. A format stores the bits, as int16."""

    bits = 16
    name = "bf16"
    word = Word(2, "int16")
    instruction = "bf16"
    coarse = True

    def encode(self, weight: Matrix, tile: int) -> tuple[Matrix, np.ndarray]:
        csr = weight.csr
        bits = Widened("bfloat16").stored(np.clip(csr.data, -_LARGEST, _LARGEST)).view(np.int16)
        return Matrix(scipy.sparse.csr_array((bits, csr.indices, csr.indptr), weight.shape)), np.zeros(0, np.int32)

    def decode(self, stored: np.ndarray, table: np.ndarray, tile: int) -> np.ndarray:
        return widened(stored.astype(np.int16).view(np.uint16))

    def rounded(self, x: np.ndarray, tile: int) -> np.ndarray:
        return widened(Widened("bfloat16").stored(x))

    def packer(self, chunk: Chunk) -> Packer:
        return lambda vectors: paired([vector for vector, _ in vectors])

    def declare(self, cpu: Cpu) -> None:
        if "avx512_bf16" in cpu.features:
            with T.attr(0, "pragma_import_llvm", _DOT):
                T.evaluate(0)

    def multiply_add(self, sums: Expr | None, inputs: Expr, weights: Expr, cpu: Cpu) -> Expr:
        if "avx512_bf16" in cpu.features:
            return tirx.call_pure_extern("float32x16", "sparsec_dpbf16ps", sums, inputs, weights)
        sixteen, top = (splat(bits, cpu.lanes, "int32") for bits in (16, -1 << 16))
        low = as_type(inputs << sixteen, "float32") * as_type(weights << sixteen, "float32")
        return sums + low + as_type(inputs & top, "float32") * as_type(weights & top, "float32")


def paired(vectors: Sequence[Expr]) -> Expr:
    """An int32 vector that has two fp32 vectors side by side."""
    return side_by_side([_upper_half(vector) for vector in vectors])


def _upper_half(vector: Expr) -> Expr:
    """Rounded to the nearest, unless that would carry a large value to infinity, or a NaN into the sign."""
    lanes, vector = lanes_of(vector), let(vector)
    half, sixteen = (splat(bits, lanes, "uint32") for bits in (1 << 15, 16))
    bits = as_type(vector, "uint32")
    return tirx.Select(tirx.abs(vector) < splat(_LARGEST, lanes), bits + half, bits) >> sixteen
