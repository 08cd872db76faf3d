"""Parse a serialised model without copying its weights.

Protobuf would copy every weight once to parse it and again to hand it over. So the large payloads are cut out
of the bytes first, and each is replaced by an external-data entry that points back to where it lies.
"""

from collections.abc import Iterator
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

from sparsec.frontend.onnx.reading.limits import MAX_NESTING

IN_PLACE = "\0in place"  # a location that no file can have

_SMALL = 4096  # bytes; shorter fields are left to protobuf
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_DATA_TYPE, _FLOAT_DATA, _RAW_DATA, _EXTERNAL_DATA = 2, 4, 9, 13

# For each message, the numbers of the fields that lead to tensors.
_ROUTES = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 22: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}


class _Field(NamedTuple):
    number: int
    delimited: bool
    start: int  # of its tag
    payload: int
    end: int

    @property
    def large(self) -> bool:
        return self.delimited and self.end - self.payload >= _SMALL


def parse(data: memoryview) -> onnx.ModelProto:
    """Raises protobuf's `DecodeError`."""
    return onnx.ModelProto.FromString(_slim(data, 0, len(data), "model", 0))


def _slim(data: memoryview, start: int, end: int, kind: str, depth: int) -> bytes:
    if depth > 3 * MAX_NESTING + 8:
        raise DecodeError(f"its graphs are nested more than {MAX_NESTING} deep")
    if kind == "tensor":
        return _slim_tensor(data, start, end)
    parts: list[bytes | memoryview] = []
    for field in _fields(data, start, end):
        if field.large and (inner := _ROUTES[kind].get(field.number)):
            body = _slim(data, field.payload, field.end, inner, depth + 1)
            parts += [data[start : field.start], _encode(field.number << 3 | _DELIMITED), _encode(len(body)), body]
            start = field.end
    return b"".join([*parts, data[start:end]])


def _slim_tensor(data: memoryview, start: int, end: int) -> bytes:
    payloads = []
    element = None
    for field in _fields(data, start, end):
        if field.number in (_FLOAT_DATA, _RAW_DATA, _EXTERNAL_DATA):
            payloads.append(field)
            if len(payloads) > 1:
                return bytes(data[start:end])
        elif field.number == _DATA_TYPE and not field.delimited:
            element = _decode(data, field.payload, field.end)[0]
    # Packed floats have the layout of raw data.
    usable = (_RAW_DATA, _FLOAT_DATA) if element == onnx.TensorProto.FLOAT else (_RAW_DATA,)
    if not payloads or not payloads[0].large or payloads[0].number not in usable:
        return bytes(data[start:end])
    field = payloads[0]
    pointer = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
    for key, value in (("location", IN_PLACE), ("offset", field.payload), ("length", field.end - field.payload)):
        pointer.external_data.add(key=key, value=str(value))
    return b"".join([data[start : field.start], data[field.end : end], pointer.SerializeToString()])


def _fields(data: memoryview, at: int, end: int) -> Iterator[_Field]:
    while at < end:
        tag, payload = _decode(data, at, end)
        number, wire_type = tag >> 3, tag & 7
        if number == 0 or wire_type not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise DecodeError(f"byte {at} does not start a protobuf field")
        if wire_type == _VARINT:
            stop = _decode(data, payload, end)[1]
        elif wire_type == _DELIMITED:
            length, payload = _decode(data, payload, end)
            stop = payload + length
        else:
            stop = payload + (8 if wire_type == _FIXED64 else 4)
        if stop > end:
            raise DecodeError(f"it is cut short: a field at byte {at:,} runs to {stop:,}, past the end at {end:,}")
        yield _Field(number, wire_type == _DELIMITED, at, payload, stop)
        at = stop


def _decode(data: memoryview, at: int, end: int) -> tuple[int, int]:
    """A varint, and where it ends."""
    value = 0
    for index in range(at, min(at + 10, end)):
        value |= (data[index] & 0x7F) << 7 * (index - at)
        if data[index] < 0x80:
            return value, index + 1
    raise DecodeError(f"it is cut short or damaged at byte {at:,}")


def _encode(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])
