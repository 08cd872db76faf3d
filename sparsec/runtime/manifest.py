"""manifest.json: what a module takes and gives, what each layer became, and what its files must be."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar

from sparsec.errors import ModuleError

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
WEIGHTS = "weights.bin"
ALIGNMENT = 64  # of each constant in the weights; also what a kernel may read past the last one

_BLANK_CHECKSUM = "0" * 64
_ONNX_NAMES = {"float32": "float", "float64": "double"}

Record = TypeVar("Record")


@dataclass(frozen=True)
class Port:
    """An input or output. `name`, `shape` and `type` are as on onnxruntime's NodeArg."""

    name: str
    dtype: str  # as numpy spells it
    shape: list[int | str | None]  # a fixed size, a dynamic size's name, or None
    sparse: bool = False  # given as a scipy.sparse matrix

    @property
    def type(self) -> str:
        return f"tensor({_ONNX_NAMES.get(self.dtype, self.dtype)})"


@dataclass(frozen=True)
class Layer:
    """What became of one of the ONNX file's products with a constant weight."""

    name: str
    operator: str
    shape: tuple[int, ...]  # outputs, inputs, then a convolution's window
    sparsity: float
    format: str
    fused: tuple[str, ...]
    bytes: int
    reason: str


@dataclass(frozen=True)
class Kernel:
    """One call that the host function makes."""

    symbol: str
    layers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Cache:
    """A decoder's keys or values: the position of the input, and of the output that is the next call's input."""

    input: int
    output: int
    shape: tuple[int, ...]  # before any token
    axis: int  # of the tokens
    stored: str | None = None  # the type of its values if the caller may lend it, to be extended in place


@dataclass(frozen=True)
class Decoder:
    """The positions of the inputs and outputs that generate text."""

    tokens: int
    logits: int
    caches: tuple[Cache, ...]
    mask: int | None = None
    positions: int | None = None
    has_past: int | None = None  # the flag of optimum's merged files
    limit: int | None = None  # the most tokens of a context


@dataclass(frozen=True)
class Padding:
    """Whether the tokens that an attention mask hides are left out."""

    skipped: bool
    reason: str
    zeroed: tuple[tuple[int, int], ...] = ()  # the outputs that are zero for them: each one's position and token axis


@dataclass(frozen=True)
class Variant:
    """The model, compiled for one processor."""

    arch: str
    triple: str
    features: tuple[str, ...]  # that the CPU must have
    library: str
    layers: tuple[Layer, ...]
    kernels: tuple[Kernel, ...]
    decoder: Decoder | None = None
    programs: int = 1  # the usual one, and those for the inputs that it refuses
    padding: Padding | None = None  # None if there is no padding mask


@dataclass(frozen=True)
class Metadata:
    """What the ONNX file says of itself, under the names of onnxruntime's ModelMetadata."""

    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Digest:
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    target: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    variants: tuple[Variant, ...]  # the fastest first
    files: Mapping[str, Digest]
    narrowed_weights: str | None = None  # the `weights` option
    versions: Mapping[str, str] = field(default_factory=dict)  # of what compiled it; loading ignores them
    extras: tuple[str, ...] = ()  # the files that make it standalone, which saving over it may delete
    overridable: tuple[Port, ...] = ()  # the initializers that a caller may feed
    not_overridable: Mapping[str, str] = field(default_factory=dict)  # why each other one of the file's cannot be fed
    precision: int = 32  # the option
    metadata: Metadata = field(default_factory=Metadata)

    def encode(self) -> bytes:
        document = {"format_version": FORMAT_VERSION, "checksum": _BLANK_CHECKSUM, **asdict(self)}
        blank = json.dumps(document, indent=1).encode() + b"\n"
        return blank.replace(_BLANK_CHECKSUM.encode(), hashlib.sha256(blank).hexdigest().encode(), 1)

    @staticmethod
    def decode(text: bytes, label: str) -> "Manifest":
        try:
            document = json.loads(text)
            if (version := document["format_version"]) > FORMAT_VERSION:
                raise ModuleError(
                    f"{label} has format version {version}, and this sparsec reads up to {FORMAT_VERSION}; "
                    "upgrade sparsec, or compile the model again"
                )
            blank = text.replace(document["checksum"].encode(), _BLANK_CHECKSUM.encode(), 1)
            if hashlib.sha256(blank).hexdigest() != document["checksum"]:
                raise damaged(label, MANIFEST, "has been altered")
            return _manifest(document)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise damaged(label, MANIFEST, "cannot be read") from None


def damaged(label: str, file: str, fault: str) -> ModuleError:
    return ModuleError(f"{label} is damaged: {file} {fault}; copy or compile the module again")


def _manifest(document: dict[str, Any]) -> Manifest:
    return _record(
        Manifest,
        document,
        inputs=tuple(_record(Port, port, shape=port["shape"]) for port in document["inputs"]),
        outputs=tuple(_record(Port, port, shape=port["shape"]) for port in document["outputs"]),
        overridable=tuple(_record(Port, port, shape=port["shape"]) for port in document.get("overridable", ())),
        metadata=_record(Metadata, document.get("metadata", {})),
        variants=tuple(_variant(variant) for variant in document["variants"]),
        files={name: _record(Digest, digest) for name, digest in document["files"].items()},
    )


def _variant(entry: dict[str, Any]) -> Variant:
    layers = tuple(_record(Layer, layer) for layer in entry["layers"])
    kernels = tuple(_record(Kernel, call) for call in entry["kernels"])
    if decoder := entry.get("decoder"):
        decoder = _record(Decoder, decoder, caches=tuple(_record(Cache, cache) for cache in decoder["caches"]))
    if padding := entry.get("padding"):
        padding = _record(Padding, padding, zeroed=tuple(map(tuple, padding["zeroed"])))
    return _record(Variant, entry, layers=layers, kernels=kernels, decoder=decoder, padding=padding)


def _record(kind: type[Record], entry: dict[str, Any], **parsed: object) -> Record:
    """Unknown keys are ignored, so that a later release can add some without a new format version."""
    known = {item.name for item in fields(kind)} & entry.keys()  # type: ignore[arg-type]
    values = {name: tuple(entry[name]) if isinstance(entry[name], list) else entry[name] for name in known}
    return kind(**(values | parsed))
