"""NVIDIA's GPUs."""

from sparsec.backend.cuda import CudaGenerator
from sparsec.costs.gpu import prices
from sparsec.errors import OptionError
from sparsec.hardware import Gpu
from sparsec.methods.cuda.products import CudaProducts
from sparsec.methods.cuda.rules import lower_attention, lower_chain
from sparsec.options import Options
from sparsec.passes.decoders.caches import CacheKernels, keep_caches
from sparsec.passes.lower.heads_in_place import read_heads_in_place
from sparsec.passes.lower.keep_halves import keep_halves
from sparsec.schedules.cuda.cache import append_kernel, convert_kernel
from sparsec.schedules.cuda.default import CUDA_LIBRARY
from sparsec.schedules.cuda.padding import keep_tokens
from sparsec.targets.target import Rates, Target


def cuda_target(gpu: Gpu, options: Options) -> Target:
    if options.sparse_inputs:
        raise OptionError("sparse_inputs is for the CPU only; pass dense inputs to a CUDA module")
    return Target(
        device=gpu,
        methods=(CudaProducts(gpu),),
        prices=prices(),
        rates=Rates(flops=2e13, exponentials=1e11, bytes=1.5e12, kernels=3e5),
        rules=(lower_chain, lower_attention),
        library=CUDA_LIBRARY,
        generator=CudaGenerator(gpu),
        layouts=(
            read_heads_in_place(),
            keep_caches(options.precision, CacheKernels(append_kernel, convert_kernel, halves=True)),
            keep_halves(options),
        ),
        keep_tokens=keep_tokens if options.skip_padding else None,  # the host must wait for their count
        feature_multiple=8,  # rows are loaded in chunks of 16 bytes
    )
