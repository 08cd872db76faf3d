"""Attention's operands as pairs of bfloat16, which one instruction multiplies. A pair takes the place of an fp32."""

from dataclasses import replace

from sparsec.hardware import Cpu
from sparsec.ops.attention import Attention
from sparsec.schedules.cpu.attention.operands import Head, Strided
from sparsec.schedules.cpu.encodings.bfloat16 import paired
from sparsec.schedules.cpu.integer.dot import as_type
from sparsec.schedules.tir import Expr, Function, Index, Pointer, divide, invoke, kernel, loop, remainder, splat, when


def multiplies_pairs(spec: Attention, cpu: Cpu, precision: int) -> bool:
    """A quantised file's attention keeps its own arithmetic."""
    return precision < 32 and "avx512_bf16" in cpu.features and spec.key.size % 2 == 0 and not spec.grids


def paired_keys(key: Head, cpu: Cpu) -> Strided:
    """A pair is two features."""
    staged = key.by_feature()
    pair_rows(staged.data, key.where.size, key.tokens, staged.feature_stride, cpu)
    return replace(staged, paired=True)


def paired_values(value: Head, cpu: Cpu) -> Strided:
    """Each token is paired with the next, so that a run of keys may start anywhere."""
    staged, size = value.by_feature(), value.where.size
    data, stride = staged.data, staged.feature_stride
    with loop(size) as feature:
        data[feature * stride + value.tokens] = splat(0.0, 1)
    invoke(_routine(cpu), data, data + 1, stride, data, stride, size, value.tokens)
    return replace(staged, paired=True)


def pair_rows(block: Pointer, rows: Index, columns: Expr, stride: Index, cpu: Cpu) -> None:
    """In place, into the first half of the rows. An odd last one is paired with zeros."""
    pairs = divide(rows, 2)
    invoke(_routine(cpu), block, block + stride, 2 * stride, block, stride, pairs, columns)
    with when(remainder(rows, 2) > 0), loop(0, columns, cpu.lanes) as at:
        last = block.load(2 * pairs * stride + at, cpu.lanes)
        block[pairs * stride + at] = as_type(paired([last, splat(0.0, cpu.lanes)]), "float32")


@kernel("attention_pairs")
def _routine(f: Function, cpu: Cpu) -> None:
    first, second, stride = f.pointer("first"), f.pointer("second"), f.integer("stride")
    result, result_stride = f.pointer("result"), f.integer("result_stride")
    rows, columns = f.integers("rows", "columns")
    with loop(rows) as row, loop(0, columns, cpu.lanes) as at:
        halves = [source.load(row * stride + at, cpu.lanes) for source in (first, second)]
        result[row * result_stride + at] = as_type(paired(halves), "float32")
