"""In which type a layer multiplies on a GPU, and in which its weight is stored."""

from dataclasses import dataclass

import numpy as np

from sparsec.formats.cuda import Codes, Fragments, GpuFormat, gpu_formats
from sparsec.formats.cuda.values import grouped_codes
from sparsec.ops import Layer
from sparsec.options import Options
from sparsec.sparsity.matrix import Matrix
from sparsec.sparsity.quantised import QuantisedMatrix

_HALF_ERROR = 2**-9  # a weight that loses more is too large or too small for fp16


@dataclass(frozen=True)
class Numbers:
    half: bool
    codes: Codes | None
    grouped: Codes | None  # narrower still, for the formats that can hold them
    remarks: tuple[str, ...]

    def formats(self) -> list[GpuFormat]:
        return gpu_formats(self.half, self.codes, self.grouped)


def numbers_of(layer: Layer, options: Options) -> Numbers:
    """A layer in fp16 rounds its input too, which only the file's own type or the user may decide."""
    half = layer.stored == "float16" and (layer.origin.dtype == "float16" or options.weights == "fp16")
    remarks = []
    if options.precision < 32:
        half = half or _suits_half(layer.weight)
        why = ", as CUDA has no 8-bit kernels" if options.precision == 8 else ""
        remarks.append(f"multiplies in fp16{why}" if half else "multiplies in fp32, as fp16 cannot hold its weights")
    widest = Fragments(half=half)
    codes: Codes | None = Codes(layer.stored) if layer.stored != "float32" else None
    codes = codes if codes and codes.bits < widest.value_bits else None
    is_quantised = isinstance(layer.weight, QuantisedMatrix) or layer.stored != "float32"
    grouped = grouped_codes(layer.weight, widest.stage_inputs) if is_quantised else None
    if isinstance(layer.weight, QuantisedMatrix) and not grouped:
        remarks.append("its quantised weights are widened, as they need 8 bits or fewer and groups of a multiple of 16")
    return Numbers(half, codes, None if codes and grouped and grouped.bits >= codes.bits else grouped, tuple(remarks))


def _suits_half(weight: Matrix) -> bool:
    """The scales of groups are rounded as well."""
    tables = [weight.values, *([weight.scales] if isinstance(weight, QuantisedMatrix) else [])]
    with np.errstate(all="ignore"):
        return all(
            np.linalg.norm(each.astype(np.float16) - each) <= _HALF_ERROR * np.linalg.norm(each) for each in tables
        )
