"""The vocabulary of CUDA kernels: launches, arrays, barriers and shuffles.

A kernel is a `launch` block inside a host function of `schedules.tir`. The backend splits the two. Indices are 32-bit,
except where `wide` says otherwise. The functions named sparsec_* are the PTX instructions in backend/cuda/ptx.cuh.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import tvm
from tvm import tirx
from tvm.script.ir_builder import tirx as T

from sparsec.schedules import tir
from sparsec.schedules.tir import Expr, Index

Combine = Callable[[Expr, Expr], Expr]

WARP = 32
HALF = "uint16"  # fp16 is only ever stored, so kernels hold its bits
EXCHANGED = "exchanged"  # starts the name of an array that is never `__restrict__`
_EACH_THREADS = 256
_MOST_BLOCKS = 2**31 - 1
_ALL_LANES = tirx.const(0xFFFFFFFF, "uint32")


def stored(dtype: str | np.dtype) -> str:
    return HALF if str(dtype) == "float16" else str(dtype)


def narrow(value: Index) -> Any:
    return value if isinstance(value, int) else tir.let(value.astype("int32"))


def wide(value: Index) -> Expr:
    return tir.index(value)


def real(value: float) -> Expr:
    return tirx.const(value, "float32")


def unsigned(value: int) -> Expr:
    return tirx.const(value, "uint32")


def split(value: Any, size: Any) -> tuple[Any, Any]:
    """`divmod` for values that are never negative."""
    if isinstance(size, int) and size & (size - 1) == 0:
        return tir.let(value >> (size.bit_length() - 1)), tir.let(value & (size - 1))
    return tir.let(tirx.truncdiv(value, size)), tir.let(tirx.truncmod(value, size))


def blocks_of(count: Any, size: int) -> Any:
    return -(-count // size) if isinstance(count, int) else tirx.truncdiv(count + (size - 1), size)


def call(name: str, *arguments: Any) -> None:
    T.evaluate(tirx.call_extern("int32", name, *arguments))


def value_of(dtype: str, name: str, *arguments: Any) -> Expr:
    return tirx.call_pure_extern(dtype, name, *arguments)


def result_of(dtype: str, name: str, *arguments: Any) -> Expr:
    """Of a call that has an effect, which is made once, here."""
    return tir.let(tirx.call_extern(dtype, name, *arguments))


def as_float(bits: Expr) -> Expr:
    return value_of("float32", "__uint_as_float", bits)


def as_bits(value: Expr) -> Expr:
    return value_of("uint32", "__float_as_uint", value)


def bytes_of(low: Expr, high: Expr, choice: int) -> Expr:
    """Each hexadecimal digit of the choice picks one of the eight bytes."""
    return value_of("uint32", "__byte_perm", low, high, choice)


def byte_of(word: Expr, number: int) -> Expr:
    return bytes_of(word, unsigned(0), 0x4440 + number).astype("int32")


def as_halves(low: Expr, high: Expr) -> Expr:
    return value_of("uint32", "sparsec_narrow", low, high)


def exp(value: Expr) -> Expr:
    """By the hardware's exp2, whose error is within two units in the last place."""
    return tir.let(value_of("float32", "exp2f", value * real(math.log2(math.e))))


@dataclass(frozen=True)
class Array:
    """A flat array in global memory, shared memory or registers."""

    buffer: tirx.Buffer

    @property
    def dtype(self) -> str:
        return str(self.buffer.dtype)

    def __getitem__(self, at: Index) -> Expr:
        return tirx.BufferLoad(self.buffer, [at])

    def __setitem__(self, at: Index, value: Expr) -> None:
        T.buffer_store(self.buffer, value, [at])

    def address(self, at: Index = 0) -> Expr:
        return tirx.address_of(self[at])

    def shared_address(self, at: Index = 0) -> Expr:
        """In bytes, as the instructions on shared memory take it."""
        return value_of("int32", "sparsec_shared_address", self.address(at))

    def viewed(self, dtype: str) -> "Array":
        return _declared(self.buffer.data, dtype, self.buffer.scope())

    def load(self, at: Any, count: int) -> list[Expr]:
        """`count` elements with as few loads as can be. `at` must be a multiple of it. Narrow ones give uint32."""
        bits = {"uint16": 16, "uint8": 8}.get(self.dtype)
        if count == 1:
            return [tir.let(self[at].astype("uint32") if bits else self[at])]
        if bits:
            words = self.viewed("uint32").load(at >> (16 // bits), count * bits // 32)
            return [word >> shift & unsigned((1 << bits) - 1) for word in words for shift in range(0, 32, bits)]
        lanes = min(count, 4)
        view, first = self._vectors(lanes, at)
        vectors = [tir.let(view[first + number]) for number in range(count // lanes)]
        return [tirx.Shuffle([vector], [lane]) for vector in vectors for lane in range(lanes)]

    def store(self, at: Any, values: Sequence[Expr]) -> None:
        """The reverse of `load`, for at most four 32-bit values."""
        if len(values) == 1:
            self[at] = values[0]
        else:
            view, first = self._vectors(len(values), at)
            view[first] = tirx.Shuffle(list(values), list(range(len(values))))

    def _vectors(self, lanes: int, at: Any) -> tuple["Array", Any]:
        return self.viewed(f"{self.dtype}x{lanes}"), at >> (lanes.bit_length() - 1)

    def floats(self, at: Any, count: int = 1) -> list[Expr]:
        """Like `load`, as fp32, from an array of fp32 or fp16."""
        values = self.load(at, count)
        return (
            [tir.let(value_of("float32", "sparsec_widen", bits)) for bits in values] if self.dtype == HALF else values
        )

    def store_floats(self, at: Any, values: Sequence[Expr]) -> None:
        if self.dtype != HALF:
            self.store(at, values)
        elif len(values) == 1:
            self[at] = as_halves(values[0], real(0)).astype(HALF)
        else:
            pairs = [as_halves(*values[i : i + 2]) for i in range(0, len(values), 2)]
            self.viewed("uint32").store(at >> 1, pairs)


def _declared(data: Expr, dtype: str, scope: str = "global") -> Array:
    buffer = tirx.decl_buffer((2**31 - 1,), dtype, "view", scope=scope)
    T.add_to_parent(tirx.DeclBuffer(buffer, data=data))
    return Array(buffer)


def argument(function: tir.Function, name: str, dtype: str | np.dtype = "float32") -> Array:
    return Array(function.pointer(name, stored(dtype)).buffer)


def scratch(slot: int, count: Index, dtype: str | np.dtype, exchanged: bool = False) -> Array:
    """Device memory that is good until the next layer asks for the same slot. Ask outside a launch.

    It must be `exchanged` if a block reads what another block of the same launch wrote.
    """
    name = f"{EXCHANGED if exchanged else 'scratch'}{slot}"
    return _from_runtime(name, stored(dtype), "sparsec_cuda_scratch", slot, wide(count) * np.dtype(dtype).itemsize)


def counters(count: Index) -> Array:
    """The caller's own, all zero. A launch must leave them so. Ask outside a launch."""
    return _from_runtime(f"{EXCHANGED}_counters", "uint32", "sparsec_cuda_counters", wide(count))


def _from_runtime(name: str, dtype: str, function: str, *arguments: Index) -> Array:
    data = tirx.Var(name, tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global"))
    memory = tirx.call_extern("handle", function, *arguments)
    return _declared(T.Bind(tirx.reinterpret(data.ty, memory), var=data), dtype)


def shared(size: int, dtype: str = "float32") -> Array:
    return Array(T.alloc_buffer((size,), dtype, scope="shared"))


def dynamic_shared(words: int) -> Array:
    """The one array of a kernel that may exceed 48 KB. It starts where wgmma's swizzle pattern does."""
    return Array(T.alloc_buffer((words,), "uint32", scope="shared.dyn", align=1024))


def registers(size: int, dtype: str = "float32") -> Array:
    """Index it with constants or the variables of `unrolled` loops, or it will live in memory."""
    return Array(T.alloc_buffer((size,), dtype, scope="local"))


def zeros(size: int) -> Array:
    array = registers(size)
    with unrolled(size) as i:
        array[i] = real(0)
    return array


def holding(values: Sequence[Expr]) -> Array:
    array = registers(len(values), str(values[0].ty))
    for i, value in enumerate(values):
        array[i] = value
    return array


@contextmanager
def launch(blocks: Index, threads: int) -> Iterator[tuple[Expr, Expr]]:
    """Yields the numbers of the block and of the thread. The grid's size is the host's business alone."""
    call("sparsec_cuda_grid", wide(blocks))
    with T.launch_thread("blockIdx.x", _MOST_BLOCKS) as block, T.launch_thread("threadIdx.x", threads) as thread:
        yield block, thread


@contextmanager
def each(count: Index) -> Iterator[Expr]:
    """A launch with one thread for each of `count` items. Yields the item's number, in 64 bits."""
    count = tir.let(wide(count))
    with launch(blocks_of(count, _EACH_THREADS), _EACH_THREADS) as (block, thread):
        item = tir.let(wide(block) * _EACH_THREADS + wide(thread))
        with tir.when(item < count):
            yield item


@contextmanager
def loop(start: Index, stop: Index, step: int = 1) -> Iterator[Expr]:
    with T.serial(start, stop, step=None if step == 1 else step) as variable:
        yield variable


@contextmanager
def rolled(start: Index, stop: Index, step: int = 1) -> Iterator[Expr]:
    """A short loop that the compiler must not unroll, as that would cost more registers or instructions."""
    with T.serial(start, stop, step=None if step == 1 else step, annotations={"disable_unroll": True}) as variable:
        yield variable


@contextmanager
def unrolled(count: int) -> Iterator[Expr]:
    with T.unroll(0, count) as variable:
        yield variable


def provided(condition: Expr, needed: bool) -> AbstractContextManager[None]:
    """`tir.when`, for a condition that is often known to hold."""
    return tir.when(condition) if needed else nullcontext()


@contextmanager
def shared_out(count: int, thread: Expr, threads: int) -> Iterator[Expr]:
    """The thread's share of `count` items, unrolled."""
    with unrolled(-(-count // threads)) as turn:
        item = tir.let(turn * threads + thread)
        with provided(item < count, count % threads > 0):
            yield item


def guarded(condition: Expr, read: Callable[[], Expr], otherwise: float = 0.0) -> Expr:
    """`read()` where the condition holds, without touching memory where it does not."""
    result = registers(1)
    result[0] = real(otherwise)
    with tir.when(condition):
        result[0] = read()
    return tir.let(result[0])


def barrier() -> None:
    call("__syncthreads")


def warp_barrier() -> None:
    call("__syncwarp")


def shuffle(value: Expr, lane: Index) -> Expr:
    return result_of(str(value.ty), "__shfl_sync", _ALL_LANES, value, lane)


def kept(value: Expr, lane: Expr) -> Expr:
    """The same value, which ptxas must hold in a register. It would rather work it out again on each turn of a loop."""
    return shuffle(value, lane)


def across_lanes(value: Expr, lanes: int, combine: Combine = operator.add) -> Expr:
    """Reduce over each run of `lanes` lanes. All of them get the result, and the whole warp must take part."""
    value = tir.let(value)
    for bit in range(lanes.bit_length() - 1):
        other = result_of(str(value.ty), "__shfl_xor_sync", _ALL_LANES, value, 1 << bit)
        value = tir.let(combine(value, other))
    return value


def scan_lanes(value: Expr, lane: Expr, lanes: int = WARP) -> Expr:
    """The sum over this lane and all before it, in each run of `lanes` lanes, within which `lane` counts."""
    for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
        earlier = result_of(str(value.ty), "__shfl_up_sync", _ALL_LANES, value, distance)
        value = tir.let(tirx.Select(lane >= distance, value + earlier, value))
    return value


def across_threads(value: Expr, thread: Expr, threads: int, combine: Combine = operator.add) -> Expr:
    """Reduce over a warp, or over a whole block of more threads. In a loop, a barrier must end each turn."""
    total = across_lanes(value, WARP, combine)
    if threads == WARP:
        return total
    parts = shared(threads // WARP)
    warp, lane = split(thread, WARP)
    with tir.when(lane == 0):
        parts[warp] = total
    barrier()
    return tir.let(reduce(combine, [parts[at] for at in range(threads // WARP)]))
