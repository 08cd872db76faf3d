"""The longest context that the files beside a decoder say it was trained for."""

import json
from pathlib import Path

from sparsec.frontend.onnx.source import Source

_KEYS = ("context_length", "max_position_embeddings", "n_positions")


def stated_limit(source: Source, vocabulary: object) -> int | None:
    """From the builder's or optimum's configuration, if its vocabulary shows that it is this model's."""
    if not isinstance(source.original, Path):
        return None
    for name in ("genai_config.json", "config.json"):
        try:
            config = json.loads(source.original.with_name(name).read_bytes())
            config = config.get("model", config)
            limits = [config[key] for key in _KEYS if type(config.get(key)) is int and config[key] > 0]
            if limits and config["vocab_size"] == vocabulary:
                return int(limits[0])
        except (OSError, ValueError, KeyError, AttributeError):
            continue
    return None
