"""Tell whether a weight still has the values that were compiled, without reading it.

A tensor's version counter misses writes through `.data` and numpy. So the snapshot shares the weight's memory as a
copy-on-write clone: whatever then asks to write the weight moves it to another address.
"""

import ctypes
from pathlib import Path

import torch

_address = torch._C._data_address
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


class Snapshot:
    def __init__(self, weight: torch.Tensor) -> None:
        self._take(weight)

    def matches(self, weight: torch.Tensor) -> bool:
        """Of a tensor that has the same shape, strides and type, as torch.compile has checked."""
        if _address(weight) == _address(self._kept) and weight.storage_offset() == self._kept.storage_offset():
            return True
        if not same_bytes(weight, self._kept):
            return False
        if self.shared:
            self._take(weight)
        return True

    def values(self) -> torch.Tensor:
        """A tensor that may be written."""
        return torch._lazy_clone(self._kept)

    def _take(self, weight: torch.Tensor) -> None:
        # Memory that numpy or another process can reach is written with no word to PyTorch, and must be compared.
        self.shared = weight.untyped_storage().resizable() and not weight.is_shared()
        self._kept = torch._lazy_clone(weight.detach()) if self.shared else weight.detach().clone()


def same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    first, second = first.detach().contiguous(), second.detach().contiguous()
    starts = (_address(tensor) + tensor.storage_offset() * tensor.element_size() for tensor in (first, second))
    return first.nbytes == second.nbytes and _memcmp(*starts, first.nbytes) == 0


def leave_files(weights: list[torch.Tensor]) -> None:
    """Copy the weights that are private mappings of a checkpoint, as transformers loads them, into PyTorch's memory."""
    foreign = [weight for weight in weights if not weight.untyped_storage().resizable()]
    lines = Path("/proc/self/maps").read_bytes().splitlines() if foreign else []
    mappings = [
        range(*(int(bound, 16) for bound in bounds.split(b"-")))
        for bounds, access, _, _, inode, *_ in map(bytes.split, lines)
        if access.endswith(b"p") and inode != b"0"
    ]
    for weight in foreign:
        if any(_address(weight) in mapping for mapping in mappings):
            with torch.inference_mode(weight.is_inference()):
                weight.data = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype).copy_(weight.data)
