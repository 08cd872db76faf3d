"""Read a warp's slices of one stage from shared memory, as the registers of operand A. Compressed ones are expanded."""

from dataclasses import dataclass
from typing import Any

from tvm import tirx

from sparsec.formats.cuda import Bitmask, Fragments
from sparsec.formats.cuda.dense import GROUP_WORDS, SLICE_ROWS
from sparsec.schedules import tir
from sparsec.schedules.cuda import device, widening
from sparsec.schedules.cuda.device import WARP, Array, byte_of, unrolled, unsigned
from sparsec.schedules.tir import Expr, Index

_STEPS = 4  # instructions in a dense stage


def slices_of(stored: Any, memory: Array, first: Expr, count: int, lane: Expr) -> "Slices":
    """The whole warp must take part."""
    return (_Masked if stored.masked else Slices)(stored, memory, first, count, lane)


@dataclass
class Slices:
    format: Fragments
    memory: Array
    first: Expr
    count: int
    lane: Expr

    def read(self, index: Expr, half: Index) -> list[Expr]:
        """The lane's registers for half a stage: four for each instruction."""
        stored = self.format
        registers = self._codes(index, half)
        if not stored.codes:
            return registers
        groups = self._groups(index, half)
        # A register belongs to the lower row if it is odd, and each two move on by as many inputs.
        owners = [
            groups[i // 2 * len(groups) * 2 // len(registers)][i % 2] if groups else None for i in range(len(registers))
        ]
        if stored.half:
            return [widening.to_halves(stored.codes, *each) for each in zip(registers, owners, strict=True)]
        return [device.as_bits(widening.to_float(stored.codes, *each)) for each in zip(registers, owners, strict=True)]

    def metadata(self, index: Expr) -> Expr:
        return tir.let(self.memory[self._start(index) + self.format.value_words + self.lane])

    def _start(self, index: Expr) -> Expr:
        return self.first + index * self.format.stage_words

    def _codes(self, index: Expr, half: Index) -> list[Expr]:
        stored, together = self.format, self.format.registers_in_word
        count, at = stored.registers // together, self._start(index) + half * (stored.value_words // 2)
        width = min(count, 4)
        words = [
            word
            for done in range(0, count, width)
            for word in self.memory.load(at + done * WARP + self.lane * width, width)
        ]
        return [word >> place * stored.value_bits if place else word for word in words for place in range(together)]

    def _groups(self, index: Expr, half: Index) -> list[list[widening.Group]]:
        """Those that meet this half, each for the lane's two rows."""
        stored, pair = self.format, (self.lane >> 2) * 2
        table, groups = self._start(index) + (stored.stage_words - stored.groups * GROUP_WORDS), []
        for number in range(-(-stored.groups // 2)):
            at = tir.let(table + (half * (stored.groups // 2) + number) * GROUP_WORDS)
            scales = self.memory.viewed("float32").load(at + pair, 2)
            (zeros,) = self.memory.viewed("uint16").load((at + SLICE_ROWS) * 2 + (self.lane >> 2), 1)
            groups.append([(scales[0], zeros & unsigned(0xFF)), (scales[1], zeros >> 8)])
        return groups


@dataclass
class _Masked(Slices):
    """Neighbouring lanes read neighbouring values, so that the loads seldom meet in a bank."""

    format: Bitmask

    def __post_init__(self) -> None:
        stored = self.format
        self._bits = stored.stage_inputs // 2 // _STEPS  # of a lane, for one instruction
        self._masks = device.registers(self.count, "uint32")
        self._places = device.registers(self.count * _STEPS, "int32")
        with unrolled(self.count) as index:
            masks = self.memory.viewed(f"uint{self._bits * _STEPS}")
            (mask,) = masks.load(self._start(index) * (WARP // stored.mask_words) + self.lane, 1)
            self._masks[index] = mask
            self._find_places(index, mask)

    def _find_places(self, index: Expr, mask: Expr) -> None:
        """One scan over the lanes serves four instructions, a byte each. Only the last lane's sum overflows."""
        fields = [mask & unsigned((1 << self._bits) - 1 << step * self._bits) for step in range(_STEPS)]
        own = tir.let(
            sum(device.value_of("int32", "__popc", field).astype("uint32") << 8 * at for at, field in enumerate(fields))
        )
        before = tir.let(device.scan_lanes(own, self.lane) - own)
        last = [device.shuffle(each, WARP - 1) for each in (before, own)]
        place = self.memory.shared_address(self._start(index) + self.format.mask_words)
        size = self.format.value_bits // 8
        for step in range(_STEPS):
            self._places[index * _STEPS + step] = place + byte_of(before, step) * size
            place = tir.let(place + (byte_of(last[0], step) + byte_of(last[1], step)) * size)

    def _codes(self, index: Expr, half: Index) -> list[Expr]:
        mask, values = tir.let(self._masks[index] >> half * 2 * self._bits), device.registers(2 * self._bits, "uint32")
        for step in range(2):
            first = index * _STEPS + step
            place = device.holding([_pick(half, self._places[first], self._places[first + 2])])
            with unrolled(self._bits) as i:
                bit = step * self._bits + i
                values[bit] = unsigned(0)
                with tir.when(tirx.NE(mask & unsigned(1) << bit.astype("uint32"), unsigned(0))):
                    values[bit] = device.result_of("uint32", f"sparsec_load_shared{self.format.value_bits}", place[0])
                    place[0] += self.format.value_bits // 8
        if self.format.half:
            return [device.bytes_of(values[i], values[i + 1], 0x5410) for i in range(0, 2 * self._bits, 2)]
        return [values[i] for i in range(2 * self._bits)]


def _pick(half: Any, first: Expr, second: Expr) -> Expr:
    return (first, second)[half] if isinstance(half, int) else tirx.Select(half == 0, first, second)
