"""The sizes that every image kernel takes at run time, so that layers of any shape share its code."""

from typing import Generic, NamedTuple, TypeVar

from sparsec.schedules.tir import Expr, Function

Number = TypeVar("Number")


class Sizes(NamedTuple, Generic[Number]):
    batch: Number
    channels: Number
    height: Number
    width: Number
    outputs: Number
    out_height: Number
    out_width: Number
    pad_top: Number
    pad_left: Number


class Depth(NamedTuple, Generic[Number]):
    """The axis along which a volume's planes are stacked."""

    inputs: Number
    outputs: Number
    pad: Number
    stride: Number


def declare_depth(f: Function) -> Depth[Expr]:
    return Depth(*(f.integer(f"depth_{name}") for name in Depth._fields))


def declare_sizes(f: Function) -> Sizes[Expr]:
    return Sizes(*(f.integer(name) for name in Sizes._fields))
