"""Tell what each of a decoder's inputs and outputs is for, from their names, types and shapes."""

import re
from collections.abc import Sequence

from sparsec.errors import ModelError
from sparsec.runtime.manifest import Cache, Decoder, Port

_ROLES = {"mask": "mask", "positions": "position", "has_past": "use_cache"}  # and a word in such an input's name
_EXPORT = "Export it with its cache, as optimum's task text-generation-with-past and onnxruntime-genai's builder do"


def find_decoder(inputs: Sequence[Port], outputs: Sequence[Port]) -> Decoder:
    """Raises ModelError if the ports are not a decoder's."""
    pasts = [at for at, port in enumerate(inputs) if "float" in port.dtype and len(port.shape) >= 3]
    others = [at for at in range(len(inputs)) if at not in pasts]
    roles = {
        role: next((at for at in others if word in inputs[at].name.lower()), None) for role, word in _ROLES.items()
    }
    rest = [at for at in others if at not in roles.values()]
    tokens = next((at for at in rest if inputs[at].dtype in ("int32", "int64") and len(inputs[at].shape) == 2), None)
    if tokens is None:
        raise _no_decoder("it has no input of token ids, as integers of shape [batch, tokens]")
    if not (caches := _pair(inputs, outputs, pasts)):
        raise _no_decoder(f"it has no key/value cache that goes in and comes out. {_EXPORT}")
    fed = {tokens, *roles.values(), *(cache.input for cache in caches)}
    if unknown := [port.name for at, port in enumerate(inputs) if at not in fed or _is_odd(port, at, roles)]:
        raise _no_decoder(f"it also needs the input {unknown[0]!r}, and only tokens can be given; call `run` instead")
    given = [inputs[at] for at in (tokens, roles["mask"]) if at is not None]
    if fixed := [port for port in given if isinstance(port.shape[1], int) or _is_batch(port.shape[0])]:
        raise _no_decoder(f"the shape of {fixed[0].name!r} is fixed at {fixed[0].shape}; compile without input_shapes")
    return Decoder(tokens=tokens, logits=_logits(outputs, caches), caches=caches, **roles)


def _no_decoder(reason: str) -> ModelError:
    return ModelError(f"this module is no decoder that can generate text: {reason}")


def _is_batch(size: int | str | None) -> bool:
    return isinstance(size, int) and size != 1


def _is_odd(port: Port, at: int, roles: dict[str, int | None]) -> bool:
    if at == roles["positions"]:
        return len(port.shape) not in (1, 2) or port.dtype not in ("int32", "int64")
    return at == roles["mask"] and len(port.shape) != 2


def _pair(inputs: Sequence[Port], outputs: Sequence[Port], pasts: list[int]) -> tuple[Cache, ...]:
    """Each goes with the first free output that could be its longer self, and by preference one that is named alike."""
    free, caches = list(range(len(outputs))), []
    for at in pasts:
        past = inputs[at]
        fitting = [number for number in free if _could_follow(past, outputs[number])]
        if not fitting:
            continue
        alike = [number for number in fitting if _label(outputs[number].name) == _label(past.name)]
        free.remove(number := (alike or fitting)[0])
        sizes = [a if isinstance(a, int) else b for a, b in zip(past.shape, outputs[number].shape, strict=True)]
        if not (growing := [axis for axis, size in enumerate(sizes) if axis and not isinstance(size, int)]):
            raise _no_decoder(f"its cache {past.name!r} has the fixed shape {sizes}, so it cannot grow")
        empty = [0 if axis == growing[-1] else size if isinstance(size, int) else 1 for axis, size in enumerate(sizes)]
        caches.append(Cache(at, number, tuple(empty), growing[-1]))
    return tuple(caches)


def _could_follow(past: Port, present: Port) -> bool:
    if past.dtype != present.dtype or len(past.shape) != len(present.shape) or "logit" in present.name.lower():
        return False
    return all(a == b for a, b in zip(past.shape, present.shape, strict=True) if type(a) is type(b) is int)


def _label(name: str) -> list[str]:
    """The layer's number, and whether it holds keys or values."""
    words = re.findall(r"[a-z]+|\d+", re.sub(r"key_?values?", "", name.lower()))
    return [word if word.isdigit() else word[0] for word in words if re.fullmatch(r"\d+|k|v|keys?|values?", word)]


def _logits(outputs: Sequence[Port], caches: Sequence[Cache]) -> int:
    taken = {cache.output for cache in caches}
    able = [
        at
        for at, port in enumerate(outputs)
        if at not in taken and "float" in port.dtype and len(port.shape) in (2, 3) and "hidden" not in port.name.lower()
    ]
    if not able:
        raise _no_decoder("it gives no logits. Export it with its language-model head")
    return next((at for at in able if "logit" in outputs[at].name.lower()), able[0])
