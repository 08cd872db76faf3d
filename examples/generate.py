"""Generate text with a compiled decoder, whose key/value cache goes in and out of the module.

    python models/make.py smollm2-cache --sparsity
    python examples/generate.py models/downloads/smollm2-cache.onnx HuggingFaceTB/SmolLM2-135M-Instruct "The sea is"

The tokenizer is a tokenizer.json file or a repository on the Hugging Face hub, and needs `pip install tokenizers`.
"""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

import sparsec

PAST, PRESENT = "past_key_values", "present"


def generate(module: sparsec.Module, prompt: Sequence[int]) -> Iterator[int]:
    """The likeliest next token, again and again. The prompt is read in one call, and each later call has one token."""
    inputs = {port.name: port for port in module.get_inputs()}
    cache = {
        name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
        for name, port in inputs.items()
        if name.startswith(PAST)
    }
    wanted = ["logits", *(name.replace(PAST, PRESENT) for name in cache)]
    tokens, seen = list(prompt), 0
    while True:
        feed = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, seen + len(tokens)), np.int64),
            "position_ids": np.arange(seen, seen + len(tokens))[None],
        }
        logits, *present = module.run(wanted, {name: feed[name] for name in feed.keys() & inputs} | cache)
        cache = dict(zip(cache, present, strict=True))
        seen, tokens = seen + len(tokens), [int(logits[0, -1].argmax())]
        yield tokens[0]


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="an ONNX file, or a compiled module")
    parser.add_argument("tokenizer")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=40)
    arguments = parser.parse_args()
    read = Tokenizer.from_file if Path(arguments.tokenizer).is_file() else Tokenizer.from_pretrained
    tokenizer = read(arguments.tokenizer)
    if not hasattr(tokenizer, "encode"):  # since tokenizers 1.0
        tokenizer = tokenizer.compile()
    module = sparsec.load(arguments.model) if arguments.model.is_dir() else sparsec.compile(arguments.model)
    start = time.perf_counter()
    tokens = list(islice(generate(module, tokenizer.encode(arguments.prompt).ids), arguments.tokens))
    print(arguments.prompt + tokenizer.decode(tokens))
    print(f"{len(tokens) / (time.perf_counter() - start):.0f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
