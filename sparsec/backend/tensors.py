"""The host function's tensors: where each lies, how long it lives, and the statements that allocate and copy it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from tvm import tirx

from sparsec.backend.code import Code, extern, sequence
from sparsec.backend.memory import Storage, assign_slots
from sparsec.backend.sizes import Sizes
from sparsec.errors import UnsupportedError
from sparsec.ir import Size
from sparsec.schedules.tir import Expr, index

_TYPICAL_SIZE = 32  # stands for a dynamic size when slots are planned


@dataclass(frozen=True)
class Tensor:
    address: Expr
    shape: tuple[Size, ...]
    item_bytes: int
    storage: Storage | None = None  # None for an input or a constant
    lent: Expr | None = None  # of a cache that the caller may lend: its room in tokens, or 0 if it is not lent
    room: Size | None = None  # of the start of a cache: the tokens of the whole


def leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list | tuple) else [value]


class Tensors:
    def __init__(self, code: Code, sizes: Sizes) -> None:
        self._code = code
        self._sizes = sizes
        self._storages: list[Storage] = []
        self.step = 0  # tensors that are used in one step never share memory

    def allocate(self, shape: tuple[Size, ...], item_bytes: int) -> Tensor:
        storage = self._storage(shape, item_bytes)
        storage.allocated = self._code.cells
        tensor = Tensor(self._code.new_cell(), shape, item_bytes, storage)
        self._reserve(tensor, self.bytes_of(tensor))
        return tensor

    def allocate_unless_lent(self, shape: tuple[Size, ...], item_bytes: int, cache: Tensor) -> Tensor:
        """In the cache's own memory if the caller has lent it."""
        assert cache.lent is not None
        is_lent, length = cache.lent > 0, index(shape[2])
        notes = [(" has room for ", cache.lent), (" tokens, but the call needs ", length)]
        self._code.refuse(tirx.And(is_lent, length > cache.lent), "a lent cache", notes, "")
        self._sizes.product(shape, item_bytes)  # outside the branch, since later statements reuse it
        with self._code.block() as allocation:
            tensor = self.allocate(shape, item_bytes)
        self._code.either(is_lent, [self._code.store(tensor.address, cache.address)], allocation)
        return replace(tensor, lent=cache.lent)

    def like(self, value: Any) -> Any:
        """Tensors that have no shape or memory until `copy` gives them some."""
        if isinstance(value, list):
            return [self.like(item) for item in value]
        shape = tuple(self._code.new_cell() for _ in value.shape)
        return Tensor(self._code.new_cell(), shape, value.item_bytes, self._storage(value.shape, value.item_bytes))

    def copy(self, source: Tensor, target: Tensor) -> None:
        if len(source.shape) != len(target.shape):
            raise UnsupportedError("the branches of an If, or the steps of a loop, give tensors of different ranks")
        for cell, size in zip(target.shape, source.shape, strict=True):
            self._code.add(self._code.store(cell, size))
        self._reserve(target, self.bytes_of(source))
        self._code.call("sparsec_copy", self.use(target), self.use(source), self.bytes_of(source))

    def duplicate(self, tensor: Tensor) -> Tensor:
        copy = self.like(tensor)
        self.copy(tensor, copy)
        self.step += 1
        return copy

    def write_into(self, tensor: Tensor, output: int, reply: Sequence[Expr]) -> None:
        """Let its kernel write the caller's output, unless it has no kernel or that writes another already."""
        storage = tensor.storage
        if not storage or storage.output is not None:
            return
        storage.output = output
        cells = [self._code.cell_of(size) for size in tensor.shape if not isinstance(size, int)]
        if storage.allocated and max(cells, default=0) < storage.allocated and tensor.room is None:
            storage.reply, storage.sizes = tuple(reply), (*tensor.shape, *[-1] * (len(reply) - 2 - len(tensor.shape)))

    def use(self, tensor: Tensor) -> Expr:
        """Its address. It lives at least until the end of this step."""
        if tensor.storage:
            tensor.storage.last = self.step
        return tensor.address

    def read(self, tensor: Tensor, at: Size) -> Expr:
        address = self.use(tensor) + index(at * tensor.item_bytes)
        return self._code.keep(extern("sparsec_read", address, tensor.item_bytes))

    def bytes_of(self, tensor: Tensor) -> Size:
        return self._sizes.product(tensor.shape, tensor.item_bytes)

    @contextmanager
    def repeated(self) -> Iterator[list[Tensor]]:
        """For a loop's body. What it reads from outside, and what is put on the list, lives through all of it."""
        older, first = list(self._storages), self.step
        throughout: list[Tensor] = []
        yield throughout
        for storage in (tensor.storage for tensor in throughout if tensor.storage):
            storage.first, storage.last = first, self.step
        for storage in older:
            if storage.last >= first:
                storage.last = self.step
        self.step += 1

    def plan(self, first_slot: int) -> int:
        """Give each tensor a slot, from the given one on, and return the number after the last."""
        slots = assign_slots(sorted(self._storages, key=lambda storage: storage.first))
        for storage in self._storages:
            storage.slot += first_slot
        return first_slot + slots

    def _storage(self, shape: Sequence[Size], item_bytes: int) -> Storage:
        typical = item_bytes * prod(size if isinstance(size, int) else _TYPICAL_SIZE for size in shape)
        self._storages.append(Storage(self.step, self.step, typical))
        return self._storages[-1]

    def _reserve(self, tensor: Tensor, size: Size) -> None:
        def statement() -> tirx.Stmt:
            storage, code = tensor.storage, self._code
            assert storage
            if storage.output is None:
                return code.store(tensor.address, extern("sparsec_reserve", storage.slot, size))
            if not storage.reply:
                return code.store(tensor.address, extern("sparsec_output", storage.output, size))
            sizes = list(map(code.store, storage.reply[2:], storage.sizes))
            reserve = extern("sparsec_sized_output", storage.output, code.cell_of(storage.reply[0]), size)
            return sequence([*sizes, code.store(tensor.address, reserve)])

        self._code.add(statement)
