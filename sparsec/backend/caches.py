"""Which of a lowered function's inputs the caller may lend."""

from dataclasses import replace

from tvm import relax

from sparsec import ir
from sparsec.ops.cache import InPlace
from sparsec.runtime.manifest import Decoder


def lent_results(main: relax.Function) -> dict[relax.Expr, tuple[int, str]]:
    """For each tensor that may lie in a lent cache: the position of that input, and the type of its values."""
    positions = {parameter: position for position, parameter in enumerate(main.params)}
    found: dict[relax.Expr, tuple[int, str]] = {}
    for binding in (binding for block in main.body.blocks for binding in block.bindings):
        if kernel := ir.spec_of(binding.value, InPlace):
            source = ir.arguments_of(binding.value)[0]
            found[binding.var] = found.get(source) or (positions[source], kernel.stored)
        elif binding.value in found:
            found[binding.var] = found[binding.value]
    return found


def with_lent_caches(decoder: Decoder, main: relax.Function) -> Decoder:
    """Where the function pairs an output with an input, that holds, whatever their names suggest."""
    lent, ending = lent_results(main), main.body.body
    outputs = ending if isinstance(ending, relax.Tuple) else main.body.blocks[-1].bindings[-1].value
    fields = outputs.fields if isinstance(outputs, relax.Tuple) else ()
    known = {lent[field][0]: (at, lent[field][1]) for at, field in enumerate(fields) if field in lent}
    caches = [
        replace(cache, output=known[cache.input][0], stored=known[cache.input][1]) if cache.input in known else cache
        for cache in decoder.caches
    ]
    return replace(decoder, caches=tuple(caches))
