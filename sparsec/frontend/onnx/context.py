"""The longest context that a decoder's metadata, or the files beside it, say it was trained for."""

import json
from pathlib import Path

from sparsec.frontend.onnx.source import Source

LIMIT_KEY = "max_position_embeddings"
_KEYS = ("context_length", LIMIT_KEY, "n_positions")


def stated_limit(source: Source, vocabulary: object) -> int | None:
    """A configuration of the builder's or optimum's counts if its vocabulary shows that it is this model's."""
    if (own := source.metadata.custom_metadata_map.get(LIMIT_KEY, "")).isdecimal():
        return int(own)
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
