"""onnxruntime, and NVIDIA's libraries through PyTorch. The latter are timed by events, with a cold L2 cache."""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

_CACHE_FILLER_BYTES = 512 << 20


def torch_on_gpu() -> Any:
    """None if PyTorch is missing, cannot load its libraries, or sees no GPU."""
    try:
        import torch
    except (ImportError, OSError):
        return None
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    return torch if torch.cuda.is_available() else None


def onnxruntime_on_gpu(model: bytes, tf32: bool) -> Any:
    """A session. Left alone, onnxruntime would fall back on the CPU, and be timed there."""
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise RuntimeError("this onnxruntime has no CUDA provider; install onnxruntime-gpu")
    if hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()  # finds the cuBLAS and cuDNN that pip installed
    session = onnxruntime.InferenceSession(model, providers=[("CUDAExecutionProvider", {"use_tf32": int(tf32)})])
    if "CUDAExecutionProvider" not in session.get_providers():
        raise RuntimeError("onnxruntime could not start its CUDA provider")
    session.disable_fallback()
    return session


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
