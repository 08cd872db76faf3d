"""Chat with a compiled decoder, in the model's own template. Each line that you type is a turn.

    pip install onnxruntime-genai transformers jinja2
    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p int4 -e cpu -o smollm2
    sparsec compile smollm2/model.onnx -o smollm2.sparsec
    python examples/generate.py smollm2.sparsec HuggingFaceTB/SmolLM2-135M-Instruct

The tokenizer is a folder, or a repository on the Hugging Face hub.
"""

import argparse
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import sparsec


def reply(conversation: sparsec.Conversation, tokenizer: Any, messages: list[dict[str, str]], **settings: Any) -> str:
    """The template is given every turn, and the conversation reads only what it has not read before."""
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    start, tokens, shown = time.perf_counter(), [], ""
    for token in sparsec.generate(conversation, prompt, stop=tokenizer.all_special_ids, **settings):
        tokens.append(token)
        text = tokenizer.decode(tokens).rstrip("\ufffd")  # a character may take several tokens
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print(flush=True)
    print(f"({len(tokens) / (time.perf_counter() - start):.0f} tokens a second)", file=sys.stderr)
    return shown


def chat(module: sparsec.Module, tokenizer: Any, turns: Iterable[str], **settings: Any) -> list[dict[str, str]]:
    conversation, messages = sparsec.Conversation(module), []
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        messages.append({"role": "assistant", "content": reply(conversation, tokenizer, messages, **settings)})
    return messages


def typed_turns() -> Iterator[str]:
    while True:
        try:
            yield input("> " * sys.stdin.isatty())
        except EOFError:
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="an ONNX file, or a compiled module")
    parser.add_argument("tokenizer")
    parser.add_argument("turns", nargs="*", help="what to say, in place of typing it")
    parser.add_argument("--tokens", type=int, default=256, help="the most of a reply")
    parser.add_argument("--temperature", type=float, default=0.0)
    arguments = parser.parse_args()
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    if not tokenizer.chat_template:  # a model that only continues text
        tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    try:
        module = sparsec.load(arguments.model) if arguments.model.is_dir() else sparsec.compile(arguments.model)
        settings = {"max_tokens": arguments.tokens, "temperature": arguments.temperature}
        chat(module, tokenizer, arguments.turns or typed_turns(), **settings)
    except sparsec.SparsecError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
