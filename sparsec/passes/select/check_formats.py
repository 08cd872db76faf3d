"""Refuse a format or a layer name that means nothing, so that a slip of the pen is not silently ignored."""

import difflib
from collections.abc import Collection
from typing import TYPE_CHECKING

import tvm

from sparsec.errors import OptionError
from sparsec.formats.format import Named
from sparsec.ops import Layer
from sparsec.options import Options, matches
from sparsec.passes.graph import module_pass, specs_of

if TYPE_CHECKING:
    from sparsec.targets.target import Target

_SHOWN = 5


@module_pass
def check_formats(module: tvm.IRModule, options: Options, target: "Target") -> tvm.IRModule:
    """Runs after every layer has its offers, as those name the formats of the other targets and kinds of layer."""
    layers = specs_of(module, Layer)
    formats = [*target.foreign_formats, *(offer.format for layer in layers for offer in layer.offers)]
    formats += [format for method in target.methods for format in method.formats(1)]
    for asked in (options.format, *options.layer_formats.values()):
        _check_format(asked, formats, {"auto", *target.foreign_families})
    names = [name for layer in layers for name in layer.names]
    for glob in options.layer_formats:
        _check_glob(glob, names)
    return module


def _check_format(asked: str, formats: Collection[Named], others: Collection[str]) -> None:
    known = {*others, *(spelling for format in formats for spelling in format.spellings)}
    if asked not in known:
        near = difflib.get_close_matches(asked, known, n=3)
        guess = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
        families = ", ".join(sorted({*others, *(format.family for format in formats)}))
        raise OptionError(f"unknown format {asked!r}.{guess} Choose from {families}")


def _check_glob(glob: str, names: Collection[str]) -> None:
    if any(matches(name, glob) for name in names):
        return
    if not names:
        raise OptionError(f"layer_formats names {glob!r}, but the model has no layer with a constant weight")
    near = difflib.get_close_matches(glob.replace("*", ""), set(names), n=_SHOWN, cutoff=0)
    raise OptionError(f"layer_formats: {glob!r} matches no layer. The nearest names are {', '.join(map(repr, near))}")
