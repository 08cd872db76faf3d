"""What a layer would cost on the target. The compiler is asked to plan it alone, with zeros at random."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import helper

from sparsec import progress
from sparsec.compiler import plan
from sparsec.frontend.onnx.source import Port
from sparsec.options import Options
from sparsec.targets import target_for
from sparsec.tools.compression.export import exported
from sparsec.tools.compression.network import Network
from sparsec.tools.compression.survey import rule_for
from sparsec.tools.compression.units import Units
from sparsec.tools.pruning.grids import Grid
from sparsec.tools.pruning.patterns import choose_zeros
from sparsec.tools.pruning.rows import row_shape
from sparsec.tools.pruning.sites import Site
from sparsec.tools.pruning.walk import Check, Piece
from sparsec.verify.reference import Feeds

_PATTERNS = {"cpu": ("unstructured", "1x4"), "cuda": ("unstructured", "2:4", "16x16")}
_PLANNED_DENSITIES = (0.04, 0.16)  # a sparse format's time is taken to be linear in the density
_CONVERSION_BYTES = 24  # as slow as moving so many, for each value
_MOST_PLANNED = 1 << 22  # weights; a larger layer's time is scaled up from that of its first outputs


class Prices:
    """Seconds of one core, for a call with these feeds."""

    def __init__(self, network: Network, feeds: Feeds, options: Options, check: Check) -> None:
        self._network, self._options, self._check = network, options, check
        self._rates = target_for(options).rates
        self.patterns: Sequence[str] = _PATTERNS[options.target]
        self.has_int8 = options.target == "cpu"
        names = [site.weight.activation for site in network.sites if site.weight.activation not in feeds]
        values = {**feeds, **(Piece(network.source, feeds, names).run(feeds) if names else {})}
        self._inputs = {site: values[site.weight.activation].shape for site in network.sites}
        self._rows = {site: row_shape(site, values[site.weight.activation]) for site in network.sites}
        # The compiler may leave out rows that no output needs, as in a classifier's last block.
        fixed = replace(options, input_shapes={name: value.shape for name, value in feeds.items()})
        with progress.listening(lambda *_: None):
            planned = {layer.origin.name: layer.tokens for layer in plan(network.source, fixed).layers}
        self._tokens = {
            site: rows[0] if planned.get(site.weight.name) == rows[0] else math.prod(rows)
            for site, rows in self._rows.items()
        }
        self._planned: dict[object, float] = {}

    def seconds(
        self,
        site: Site,
        shape: tuple[int, int],
        pattern: str,
        int8: bool,
        densities: np.ndarray,
        outputs: np.ndarray | float = 1.0,
        inputs: np.ndarray | float = 1.0,
    ) -> np.ndarray:
        """For these shares of the outputs and inputs of a layer that has been cut down to `shape`."""
        rows, columns = site.shape(self._network.source)
        outputs, inputs = outputs * shape[0] / rows, inputs * shape[1] / columns
        (low, high), dense = _PLANNED_DENSITIES, self._plan(site, "unstructured", int8, 1.0)
        free = "unstructured" if ":" in pattern else pattern
        slope = max(self._plan(site, free, int8, high) - self._plan(site, free, int8, low), 0) / (high - low)
        fixed = float(np.clip(self._plan(site, free, int8, low) - slope * low, 0, dense))
        products = np.minimum(slope * densities, dense - fixed)
        if ":" in pattern:
            products = np.full(densities.shape, self._plan(site, pattern, int8, 0.5) - fixed)
        products = np.where(densities < 1, products, dense - fixed)
        if site.window and self.has_int8 and not int8:  # among integer convolutions, its images change their form
            values = math.prod(self._inputs[site]) + self._tokens[site] * rows
            fixed += _CONVERSION_BYTES * values / self._rates.bytes
        return products * outputs * inputs + fixed * (rows * outputs + columns * inputs) / (rows + columns)

    def unit_seconds(self, units: Units) -> float:
        """Of what lies between its layers."""
        rows, rates = self._rows[units.consumer], self._rates
        if units.kind == "heads":
            return math.prod(rows) * (
                rows[-1] * (4 * units.size / rates.flops + 1 / rates.exponentials) + 32 * units.size / rates.bytes
            )
        return self._tokens[units.consumer] / rates.exponentials if units.kind == "neurons" else 0.0

    def _plan(self, site: Site, pattern: str, int8: bool, density: float) -> float:
        shape = site.shape(self._network.source)
        key = (shape, self._inputs[site], self._tokens[site], site.window, site.weight.groups, pattern, int8, density)
        if key not in self._planned:
            self._check()
            rows = shape[0] if site.window else min(shape[0], max(_MOST_PLANNED // shape[1], 16))
            alone = exported(self._alone(site, (rows, shape[1]), pattern, int8, density))
            with progress.listening(lambda *_: None):
                (layer,) = plan(alone, self._options).layers
            chosen = (each.seconds for each in layer.candidates if each.format == layer.format)
            self._planned[key] = min(chosen) * shape[0] / rows
        return self._planned[key]

    def _alone(self, site: Site, shape: tuple[int, int], pattern: str, int8: bool, density: float) -> Network:
        matrix = np.random.default_rng(0).standard_normal(shape, np.float32)  # an integer kernel's time depends on them
        if density < 1:
            matrix[choose_zeros([np.square(matrix)], rule_for(pattern, density))[0]] = 0
        given = self._inputs[site] if site.window else (1, self._tokens[site], shape[1])
        node = helper.make_node("Conv" if site.window else "MatMul", ["x", "w"], ["y"])
        if site.window:
            node.attribute.extend(
                each for each in self._network.node_of(site).attribute if "activation" not in each.name
            )
        view = replace(site.weight.view, tensor="w", axes=(0, *range(2, len(given)), 1) if site.window else (1, 0))
        alone = replace(site, weight=replace(site.weight, view=view, activation="x"), output="y")
        source = replace(
            self._network.source,
            nodes=(node,),
            constants={"w": alone.tensor_from(self._network.source, matrix, np.float32)},
            inputs=(Port("x", "float32", given),),
            outputs=(Port("y", "float32", None),),
        )
        return Network(source, (alone,), {alone: Grid(1.0, 0, None)} if int8 else {})
