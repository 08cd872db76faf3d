"""x86 and Arm."""

from functools import partial

from sparsec.backend.generator import CpuGenerator
from sparsec.costs.cost_model import prices
from sparsec.formats.words import Word
from sparsec.hardware import Cpu
from sparsec.methods.cpu import few_tokens, panel_formats, panels, pools, sparse_input, word_formats
from sparsec.methods.cpu.convolution import DepthwiseConvolution, DirectConvolution, SparseDepthwiseConvolution
from sparsec.methods.cpu.encoded import methods_in, weigh_precision
from sparsec.methods.cpu.grouped import GroupedRows, no_worse_than_dense
from sparsec.methods.cpu.integer_convolution import UnfoldedConvolution
from sparsec.methods.cpu.integer_winograd import WinogradOfLevels
from sparsec.methods.cpu.planes import lower_pool_of_levels
from sparsec.methods.cpu.second_copy import for_any_count
from sparsec.methods.cpu.tiled_convolution import TiledConvolution
from sparsec.methods.method import Method
from sparsec.options import Options
from sparsec.passes.decoders.caches import CacheKernels, keep_caches
from sparsec.passes.fuse.experts import route_experts
from sparsec.passes.lower.attention import lower_attention
from sparsec.passes.lower.layouts import assign_layouts
from sparsec.passes.lower.tied_tables import share_tied_tables
from sparsec.schedules.cpu.cache import append_kernel, convert_kernel, converts_halves
from sparsec.schedules.cpu.default.library import cpu_library
from sparsec.schedules.cpu.encodings import encodings_of
from sparsec.schedules.cpu.encodings.levels import Levels
from sparsec.schedules.cpu.integer.dot import dot_for
from sparsec.schedules.cpu.padding import keep_tokens
from sparsec.targets.target import Rates, Target


def panel_methods(cpu: Cpu) -> tuple[panels.PanelProduct, ...]:
    return (
        panel_formats.DensePanels(cpu),
        panel_formats.SellPanels(cpu),
        panel_formats.InterleavedPanels(cpu),
        panel_formats.CsrPanels(cpu),
        panel_formats.BsrPanels(cpu),
        panel_formats.RegisterTilePanels(cpu),
        panel_formats.EllPanels(cpu),
        panel_formats.HybPanels(cpu),
        panel_formats.NOfMPanels(cpu),
        word_formats.DenseWordPanels(cpu),
        word_formats.DenseRunPanels(cpu),
        word_formats.StreamPanels(cpu),
    )


def cpu_methods(cpu: Cpu) -> tuple[Method, ...]:
    return (
        *panel_methods(cpu),
        *(method for encoding in encodings_of(cpu) for method in methods_in(encoding, panel_methods(cpu))),
        few_tokens.DenseRows(cpu),
        GroupedRows(cpu, panel_methods(cpu)),
        few_tokens.BitmaskRows(cpu),
        few_tokens.SellRows(cpu),
        few_tokens.SwitchedRows(cpu),
        few_tokens.CscRows(cpu),
        sparse_input.DenseLookups(cpu),
        sparse_input.CscLookups(cpu),
        UnfoldedConvolution(cpu, methods_in(Levels(dot_for(cpu)), panel_methods(cpu))),
        WinogradOfLevels(cpu),
        DepthwiseConvolution(cpu),
        SparseDepthwiseConvolution(cpu),
        TiledConvolution(cpu),
        *(TiledConvolution(cpu, encoding) for encoding in encodings_of(cpu) if encoding.word == Word(1, "int16")),
        DirectConvolution(cpu),
    )


def cpu_target(cpu: Cpu, options: Options) -> Target:
    rules = (
        panels.lower_conversion,
        panels.lower_chain,
        few_tokens.lower_chain,
        sparse_input.lower_product,
        lower_pool_of_levels,
        pools.lower_pool,
        pools.lower_sum_of_windows,
    )
    caches = CacheKernels(partial(append_kernel, cpu=cpu), partial(convert_kernel, cpu=cpu), converts_halves(cpu))
    return Target(
        device=cpu,
        methods=cpu_methods(cpu),
        prices=prices(cpu.core),
        rates=_rates(cpu),
        rules=tuple(partial(rule, cpu) for rule in rules),
        library=cpu_library(cpu),
        generator=CpuGenerator(cpu),
        shortlist=lambda site, offers: weigh_precision(site, no_worse_than_dense(for_any_count(site, offers))),
        rewrites=(route_experts(),),
        layouts=(
            share_tied_tables(),
            keep_caches(options.precision, caches),
            assign_layouts(),
            lower_attention(cpu, options.precision),
        ),
        rounds_attention=True,
        keep_tokens=keep_tokens,
    )


def _rates(cpu: Cpu) -> Rates:
    nanoseconds = prices(cpu.core)
    flops, exponentials = (1e9 * cpu.lanes / nanoseconds[kind] for kind in ("other_flop", "exponential"))
    return Rates(flops=flops, exponentials=exponentials, bytes=3e10, kernels=1e7)
