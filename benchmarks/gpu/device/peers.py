"""NVIDIA's libraries, through PyTorch, timed as a module times its kernels: by events, with a cold L2 cache."""

import importlib.util
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

_CACHE_FILLER_BYTES = 512 << 20


def torch_on_gpu() -> Any:
    """None without PyTorch, or if it sees no GPU."""
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    return torch if torch.cuda.is_available() else None


def peers_for(pattern: str) -> list[str]:
    return ["cublas", *{"dense": [], "2:4": ["torch 2:4"]}.get(pattern, ["cusparse"])]


def product(torch: Any, peer: str, weight: Any, x: Any) -> Callable[[], Any]:
    """Each peer gets its operands in the layout that suits it, outside the timing. All give [tokens, outputs]."""
    if peer == "cusparse":
        sparse, columns = weight.to_sparse_csr(), x.T.contiguous()
        sparse = torch.sparse_csr_tensor(
            sparse.crow_indices().int(), sparse.col_indices().int(), sparse.values(), sparse.shape
        )
        if len(x) == 1:
            return lambda: torch.mv(sparse, x[0])[None]
        return lambda: (sparse @ columns).T
    if peer == "torch 2:4":
        weight = torch.sparse.to_sparse_semi_structured(weight)
    return lambda: torch.nn.functional.linear(x, weight)


def time_peer(torch: Any, peer: str, weight: np.ndarray, x: np.ndarray, repeats: int) -> tuple[float, np.ndarray]:
    """The median seconds, and the answer."""
    call = product(torch, peer, torch.from_numpy(weight.astype(x.dtype)).cuda(), torch.from_numpy(x).cuda())
    answer = call().cpu().numpy()
    filler, seconds = torch.empty(_CACHE_FILLER_BYTES, dtype=torch.uint8, device="cuda"), []
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(4):  # for long enough to hide the time that Python takes to reach the launch
            filler.zero_()
        start.record()
        call()
        end.record()
        torch.cuda.synchronize()
        seconds.append(start.elapsed_time(end) / 1e3)
    return statistics.median(seconds), answer
