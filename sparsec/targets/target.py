"""All that differs between a CPU and a GPU, as one value."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tvm.ir.transform import Pass

from sparsec.backend.generator import Generator
from sparsec.formats.format import Named
from sparsec.hardware import Cpu, Gpu
from sparsec.methods.method import Method
from sparsec.offers import Offer
from sparsec.passes.fuse.steps import MATCHERS
from sparsec.passes.fuse.steps.match import Matcher
from sparsec.passes.lower.operators import Rule
from sparsec.passes.select.site import Site
from sparsec.schedules.cpu.default.library import Builder, Library


@dataclass(frozen=True)
class Rates:
    """What the operators around the layers sustain, each second."""

    flops: float
    exponentials: float  # or values of a curve such as GELU
    bytes: float
    kernels: float


@dataclass(frozen=True, kw_only=True)
class Target:
    device: Cpu | Gpu
    methods: tuple[Method, ...]  # of two offers that cost the same, the earlier method's wins
    prices: Mapping[str, Any]  # of the work that the methods count
    rates: Rates
    rules: tuple[Rule, ...]  # lower what is not a layer: chains, attention, pools, changes of layout
    library: Library  # the kernels of plain Relax operators
    generator: Generator
    shortlist: Callable[[Site, list[Offer]], list[Offer]] = lambda site, offers: offers  # weighs methods together
    matchers: tuple[Matcher, ...] = MATCHERS  # recognise the steps that fuse
    rewrites: tuple[Pass, ...] = ()  # of the planned graph, which only this target has kernels for
    layouts: tuple[Pass, ...] = ()  # decide how the activations are held
    feature_multiple: int = 1  # dead features are dropped only down to a multiple of this
    rounds_attention: bool = False  # its attention kernel can quantise the scores
    keep_tokens: Builder | None = None  # the kernel that finds a batch's real tokens, if padding is to be skipped
    foreign_formats: tuple[Named, ...] = ()  # others have them, so that naming one is not a slip of the pen
    foreign_families: tuple[str, ...] = ()  # likewise, of the formats that depend on the layer
