"""The rows that a layer multiplies: a token's features, or the patch of image under a convolution's window."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sparsec.errors import InputError
from sparsec.tools.pruning.sites import Site, Window
from sparsec.verify.reference import Feeds

_ROWS_FOR_EACH_INPUT, _ENOUGH_ROWS = 5, 12_000
_ADJUSTMENTS = 4
_MOST_VALUES = 1e8  # in a sample of inputs or of outputs


def padding_mask(feeds: Feeds) -> str | None:
    """The input that is 1 for each real token and 0 for padding."""
    masks = (name for name, value in feeds.items() if "mask" in name.lower() and value.ndim == 2)
    return next((name for name in masks if np.isin(feeds[name], (0, 1)).all() and feeds[name].any()), None)


@dataclass(frozen=True)
class Sample:
    """Some of a layer's rows in each batch, with how much each counts."""

    site: Site
    picks: Sequence[np.ndarray]
    weights: np.ndarray  # they sum to 1

    def inputs(self, batches: Sequence[Mapping[str, np.ndarray]]) -> np.ndarray:
        """As [rows, inputs]. A patch is ordered as `Weight.matrix` has it: by tap, then by channel."""
        name = self.site.weight.activation
        rows = self._picked([_row_view(self.site, values[name]) for values in batches])
        if not np.isfinite(rows.sum()):
            raise InputError(f"the inputs give NaN or infinity before the layer {self.site.weight.name!r}")
        return rows

    def residuals(self, site: Site, batches: Sequence[Mapping[str, np.ndarray]], count: int) -> np.ndarray | None:
        """As [rows, outputs]. None if the residual is broadcast."""
        views = []
        for values in batches:
            value, (_, shape) = values[str(site.residual)], _row_view(site, values[site.weight.activation])
            assert site.output_axis
            if value.ndim <= len(shape) or (moved := np.moveaxis(value, site.output_axis, -1)).shape != (*shape, count):
                return None
            views.append((moved, shape))
        return self._picked(views)

    def _picked(self, views: Sequence[tuple[np.ndarray, tuple[int, ...]]]) -> np.ndarray:
        first, shape = views[0]
        rows, start = np.empty((len(self.weights), math.prod(first.shape[len(shape) :])), np.float32), 0
        for (view, shape), picks in zip(views, self.picks, strict=True):
            rows[start : start + len(picks)] = view[np.unravel_index(picks, shape)].reshape(-1, rows.shape[1])
            start += len(picks)
        return rows


def sample_rows(
    site: Site,
    batches: Sequence[Mapping[str, np.ndarray]],
    feeds: Sequence[Feeds],
    outputs: int,
    emphasis: Sequence[np.ndarray] | None = None,
) -> Sample:
    """Padding is left out. `emphasis` has, for each batch, how much each row matters."""
    weights, width = [], 0
    for at, values in enumerate(batches):
        view, shape = _row_view(site, values[site.weight.activation])
        own = np.ones(math.prod(shape), np.float32) if emphasis is None else emphasis[at]
        if (name := padding_mask(feeds[at])) and shape in (feeds[at][name].shape, (feeds[at][name].size,)):
            own = own * (feeds[at][name].ravel() != 0)
        weights.append(own)
        width = math.prod(view.shape[len(shape) :])
    wanted = min(max(_ROWS_FOR_EACH_INPUT * width, _ENOUGH_ROWS), _MOST_VALUES / max(width, outputs))
    every, random = np.concatenate(weights), np.random.default_rng(0)
    # A row is picked as often as it matters, up to the weight from which all are.
    sure = float(every.sum()) / wanted if np.count_nonzero(every) > wanted else 0.0
    for _ in range(_ADJUSTMENTS if sure else 0):
        sure *= float(np.minimum(every / sure, 1).sum()) / wanted
    picks = [np.flatnonzero(own > sure * random.random(len(own))) for own in weights]
    picked = np.concatenate([np.maximum(own[chosen], sure) for own, chosen in zip(weights, picks, strict=True)])
    if not len(picked):
        raise InputError(f"none of the inputs reaches the layer {site.weight.name!r}; give more of them")
    return Sample(site, picks, picked / picked.sum())


def rows_by_group(site: Site, rows: np.ndarray) -> list[np.ndarray]:
    """The inputs of each group of a convolution."""
    groups = rows.reshape(len(rows), site.taps, site.weight.groups, -1)
    return [groups[:, :, group].reshape(len(rows), -1) for group in range(site.weight.groups)]


def row_shape(site: Site, value: np.ndarray) -> tuple[int, ...]:
    """Its product is the number of tokens or output pixels."""
    return _row_view(site, value)[1]


def _row_view(site: Site, value: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
    """The view's leading axes, whose sizes come with it, run over the rows."""
    if not (window := site.window):
        view = np.moveaxis(value, site.weight.feature_axis, -1) if value.ndim > 1 else value[None]
        return view, view.shape[:-1]
    reach = [dilation * (size - 1) + 1 for size, dilation in zip(window.sizes, window.dilations, strict=True)]
    image, pads = np.moveaxis(value, 1, -1), _pads(window, value.shape[2:], reach)
    if any(map(any, pads)):
        image = np.pad(image, [(0, 0), *pads, (0, 0)])
    patches = sliding_window_view(image, reach, tuple(range(1, 1 + len(reach))))
    steps = (1, *window.strides, 1, *window.dilations)
    view = np.moveaxis(patches[tuple(slice(None, None, step) for step in steps)], 1 + len(reach), -1)
    return view, view.shape[: 1 + len(reach)]


def _pads(window: Window, image: Sequence[int], reach: Sequence[int]) -> list[tuple[int, int]]:
    if not window.auto_pad.startswith("SAME"):
        return list(zip(window.pads[: len(reach)], window.pads[len(reach) :], strict=True))
    axes = zip(image, window.strides, reach, strict=True)
    totals = [max((math.ceil(size / stride) - 1) * stride + span - size, 0) for size, stride, span in axes]
    halves = [(total // 2, total - total // 2) for total in totals]
    return halves if window.auto_pad == "SAME_UPPER" else [(end, start) for start, end in halves]
