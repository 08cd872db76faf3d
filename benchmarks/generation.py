"""Tokens a second and perplexity, beside onnxruntime-genai and llama.cpp.

    pip install onnxruntime-genai
    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p int4 -e cpu -o smollm2
    python benchmarks/generation.py smollm2 wikitext2-valid.txt --gguf smollm2-q4_0.gguf

The text gives both the prompts and the perplexity. With --gguf, llama-bench and llama-perplexity must be on the PATH.
"""

import argparse
import json
import re
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Protocol

import numpy as np
import onnxruntime_genai as genai
from harness import machine

import sparsec

NEW_TOKENS = 32
WINDOW = 512  # as in llama.cpp's perplexity, the second half of each is scored
PEER = "onnxruntime-genai"


class Engine(Protocol):
    def speeds(self, prompt: Sequence[int]) -> tuple[float, float]:
        """Tokens a second in the prompt, and after it."""

    def perplexity(self, tokens: Sequence[int], windows: int) -> float: ...


class InProcess:
    def tokens(self, prompt: Sequence[int]) -> Iterator[int]:
        raise NotImplementedError

    def logits(self, window: Sequence[int]) -> np.ndarray:
        """Of its second half."""
        raise NotImplementedError

    def speeds(self, prompt: Sequence[int]) -> tuple[float, float]:
        tokens = self.tokens(prompt)
        times = [time.perf_counter(), *(time.perf_counter() for _ in islice(tokens, 1 + NEW_TOKENS))]
        return len(prompt) / (times[1] - times[0]), NEW_TOKENS / (times[-1] - times[1])

    def perplexity(self, tokens: Sequence[int], windows: int) -> float:
        losses = []
        for window in np.reshape(tokens[: windows * WINDOW], (-1, WINDOW)):
            logits, right = self.logits(window.tolist())[:-1], window[WINDOW // 2 + 1 :]
            logits = logits - logits.max(axis=1, keepdims=True)
            losses += list(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(right)), right])
        return float(np.exp(np.mean(losses)))


class Sparsec(InProcess):
    def __init__(self, module: sparsec.Module) -> None:
        self._module = module

    def tokens(self, prompt: Sequence[int]) -> Iterator[int]:
        return sparsec.generate(self._module, prompt, 1 + NEW_TOKENS)

    def logits(self, window: Sequence[int]) -> np.ndarray:
        return sparsec.Conversation(self._module).read(window, last=WINDOW // 2)


class Genai(InProcess):
    def __init__(self, folder: Path, threads: int) -> None:
        config = genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self.model = genai.Model(config)

    def tokens(self, prompt: Sequence[int]) -> Iterator[int]:
        """Its cache is allocated before the clock starts."""
        generator = self._generator(len(prompt) + 2 + NEW_TOKENS)

        def produce() -> Iterator[int]:
            generator.append_tokens(prompt)
            while True:
                generator.generate_next_token()
                yield int(generator.get_next_tokens()[0])

        return produce()

    def logits(self, window: Sequence[int]) -> np.ndarray:
        generator = self._generator(WINDOW + 1)
        generator.append_tokens(window)
        return np.array(generator.get_output("logits")[0, WINDOW // 2 :])

    def _generator(self, length: int) -> genai.Generator:
        settings = genai.GeneratorParams(self.model)
        settings.set_search_options(max_length=length, min_length=length - 1, do_sample=False)
        return genai.Generator(self.model, settings)


class LlamaCpp:
    """On its own kernels, with no BLAS. llama-bench does not choose tokens, which spares it a little time."""

    def __init__(self, file: Path, text: Path, threads: int) -> None:
        self._arguments, self._text = ["-m", str(file), "-t", str(threads), "-dev", "none"], text

    def speeds(self, prompt: Sequence[int]) -> tuple[float, float]:
        return self._bench("-p", len(prompt), "-n", 0), self._bench("-p", 0, "-n", NEW_TOKENS, "-d", len(prompt))

    def perplexity(self, tokens: Sequence[int], windows: int) -> float:
        done = self._run("llama-perplexity", "-f", self._text, "-c", WINDOW, "-b", WINDOW, "--chunks", windows)
        return float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[-1])

    def _bench(self, *arguments: object) -> float:
        done = self._run("llama-bench", "-r", 1, "--no-warmup", "-fa", 1, "-o", "json", *arguments)
        return float(json.loads(done.stdout)[0]["avg_ts"])

    def _run(self, program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [program, *self._arguments, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=True)


def module_of(arguments: argparse.Namespace, precision: int) -> sparsec.Module:
    path = (arguments.modules or arguments.folder) / f"precision-{precision}.sparsec"
    if not path.exists():
        sparsec.compile(arguments.folder / "model.onnx", precision=precision).save(path)
    return sparsec.load(path)


def engines_of(arguments: argparse.Namespace, threads: int) -> dict[str, Engine]:
    engines: dict[str, Engine] = {PEER: Genai(arguments.folder, threads)}
    if arguments.gguf:
        engines["llama.cpp"] = LlamaCpp(arguments.gguf, arguments.text, threads)
    for precision in arguments.precision:
        name = "sparsec" + f", precision={precision}" * (precision < 32)
        engines[name] = Sparsec(module_of(arguments, precision).with_threads(threads))
    return engines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="from onnxruntime-genai's builder")
    parser.add_argument("text", type=Path)
    parser.add_argument("--gguf", type=Path, help="the same model for llama.cpp")
    parser.add_argument("--modules", type=Path, help="where compiled modules are kept; by default in the folder")
    parser.add_argument("--precision", type=int, nargs="*", default=[32, 16])
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--prompts", type=int, nargs="*", default=[128, 2048], help="their lengths")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--windows", type=int, default=40, help=f"of {WINDOW} tokens, for the perplexity")
    arguments = parser.parse_args()
    text = arguments.text.read_text("utf-8")[: 8 * max(arguments.windows * WINDOW, *arguments.prompts, 0)]
    tokens = genai.Tokenizer(Genai(arguments.folder, 1).model).encode(text).tolist()

    print(f"{machine()}, {PEER} {genai.__version__}\n")
    print("| threads | prompt | engine | prompt, tokens/s | speed-up | next, tokens/s | speed-up |")
    print("| ---: | ---: | --- | ---: | ---: | ---: | ---: |")
    for threads in arguments.threads:
        engines = engines_of(arguments, threads)
        for engine in engines.values():
            engine.speeds(tokens[:16])
        for length in arguments.prompts:
            rounds = [
                {n: engine.speeds(tokens[:length]) for n, engine in engines.items()} for _ in range(arguments.rounds)
            ]
            speeds = {n: [statistics.median(found[n][part] for found in rounds) for part in range(2)] for n in engines}
            for name, own in speeds.items():
                cells = (f"{speed:.0f} | {speed / peer:.2f}" for speed, peer in zip(own, speeds[PEER], strict=True))
                print(f"| {threads} | {length} | {name} | {' | '.join(cells)} |", flush=True)
    for name, engine in engines.items() if arguments.windows else ():
        print(f"\nperplexity of {name}: {engine.perplexity(tokens, arguments.windows):.2f}", flush=True)


if __name__ == "__main__":
    main()
