"""The inputs and outputs that a model of transformers usually has, under the names that optimum gives them."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from sparsec.errors import OptionError
from sparsec.frontend.pytorch.call import Call, Tensors, Tracing, tensors_in
from sparsec.frontend.pytorch.export import brief, quietly

Shape = tuple[int | str, ...]

_PAST = "past_key_values"
_TOKENS = ("batch", "sequence")
_SIDE = 224
# The first is exported. None of its sizes is 1, which the exporters would take as fixed, and no two are equal.
_SIZES = (
    {"batch": 2, "sequence": 7, "past_sequence": 3, "decoder_sequence": 5, "samples": 4000, "height": 96, "width": 128},
    {"batch": 3, "sequence": 19, "past_sequence": 0, "decoder_sequence": 9, "samples": 5300, "height": 75, "width": 67},
    {"batch": 1, "sequence": 1, "past_sequence": 21, "decoder_sequence": 1, "samples": 2000, "height": 64, "width": 96},
)


@dataclass(frozen=True)
class _Task:
    model: Any
    shapes: Mapping[str, Shape]

    def call(self) -> Call:
        """Sizes that the model itself refuses, such as one token or more than it has positions for, are not checked."""
        call = Call(self.model, _forward, (), {}, Tracing.IF_RIGHT)
        examples = []
        for number, sizes in enumerate(_SIZES):
            example = self.example(sizes, torch.Generator().manual_seed(number))
            try:
                with quietly():
                    call.run(example)
                examples.append(example)
            except Exception as error:
                if number == 0:
                    raise OptionError(
                        f"{type(self.model).__name__} does not run on {', '.join(example)} alone ({brief(error)}); "
                        "load it yourself, and pass it to sparsec.compile with an example as `inputs`"
                    ) from error
        axes = {
            name: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
            for name, shape in self.shapes.items()
        }
        return replace(call, examples=tuple(examples), axes=axes)

    def example(self, sizes: Mapping[str, int], generator: torch.Generator) -> Tensors:
        sizes = {**sizes, "total_sequence": sizes["past_sequence"] + sizes["sequence"], "texts": sizes["batch"] + 1}
        text = self.model.config.get_text_config()
        example = {}
        for name, declared in self.shapes.items():
            shape = [sizes[size] if isinstance(size, str) else size for size in declared]
            if name.endswith("input_ids"):
                tensor = torch.randint(3, min(text.vocab_size, 99), shape, generator=generator)
                if isinstance(end := getattr(text, "eos_token_id", None), int) and end < text.vocab_size:
                    tensor[tensor == end] = 0
                    tensor[:, -1] = end  # some classifiers read the text's last token
            elif name == "attention_mask":
                tensor = torch.ones(shape, dtype=torch.int64)
                tensor[1:2, -2:] = 0  # with no padding in the example, the mask may be left out
            elif name == "token_type_ids":
                tensor = torch.randint(2, shape, generator=generator)
            elif name == "position_ids":
                tensor = torch.arange(sizes["past_sequence"], sizes["total_sequence"]).repeat(shape[0], 1)
            else:
                tensor = torch.randn(shape, generator=generator).to(self.model.dtype)
            example[name] = tensor.to(self.model.device)
        return example


def usual_calls(model: Any, given: Mapping[str, Sequence[int]]) -> Iterator[Call]:
    """`given` may hold a picture's size."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    main = model.main_input_name
    shapes: dict[str, Shape] = {}
    if main == "input_ids":
        shapes = dict.fromkeys(["input_ids", "attention_mask"], _TOKENS)
        if "token_type_ids" in takes and getattr(config, "type_vocab_size", 0) > 1:
            shapes["token_type_ids"] = _TOKENS
        if hasattr(config, "vision_config") and not model.can_generate():  # compares texts with pictures, as CLIP does
            shapes = dict.fromkeys(shapes, ("texts", "sequence"))
            shapes["pixel_values"] = _pictures(config.vision_config, given.get("pixel_values"))
    elif main.startswith("pixel_values"):
        shapes[main] = _pictures(getattr(config, "encoder", config), given.get(main))
    elif main == "input_values" and hasattr(config, "num_mel_bins"):
        shapes[main] = ("batch", config.max_length, config.num_mel_bins)
    elif main == "input_values":
        shapes[main] = ("batch", "samples")
    elif main == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        shapes[main] = ("batch", config.num_mel_bins, 2 * config.max_source_positions)
    else:
        raise OptionError(
            f"sparsec does not know the shape of {type(model).__name__}'s {main}; "
            "load it yourself, and pass it to sparsec.compile with an example as `inputs`"
        )
    if "decoder_input_ids" in takes and "Classification" not in type(model).__name__:
        shapes["decoder_input_ids"] = ("batch", "decoder_sequence")
    elif main == "input_ids" and model.can_generate() and (cache := _cache_shapes(model)):
        shapes["attention_mask"] = ("batch", "total_sequence")
        shapes.pop("token_type_ids", None)
        shapes |= ({"position_ids": _TOKENS} if "position_ids" in takes else {}) | cache
    yield _Task(model, shapes).call()
    if "height" in shapes.get(main, ()):
        yield _Task(model, shapes | {main: (*shapes[main][:-2], _SIDE, _SIDE)}).call()


def _pictures(config: Any, given: Sequence[int] | None) -> Shape:
    size = given[-2:] if given else getattr(config, "image_size", None) or ("height", "width")
    frames = getattr(config, "num_frames", None)
    sides = (size, size) if isinstance(size, int) else size
    return ("batch", *([frames] if frames else []), getattr(config, "num_channels", 3), *sides)


def _cache_shapes(model: Any) -> dict[str, Shape]:
    """Empty unless every layer keeps keys and values and nothing else, and the configuration asks for a cache."""
    if not getattr(model.config, "use_cache", True):
        return {}
    ids = torch.ones((1, 2), dtype=torch.int64, device=model.device)
    with quietly():
        layers = getattr(getattr(model(input_ids=ids, use_cache=True), _PAST, None), "layers", [])
    plain = (transformers.cache_utils.DynamicLayer, transformers.cache_utils.DynamicSlidingWindowLayer)
    if not all(type(layer) in plain and layer.keys is not None for layer in layers):
        return {}
    return {
        f"{_PAST}.{number}.{part}": ("batch", tensor.shape[1], "past_sequence", tensor.shape[3])
        for number, layer in enumerate(layers)
        for part, tensor in (("key", layer.keys), ("value", layer.values))
    }


def _forward(model: Any, tensors: Tensors) -> Tensors:
    arguments: dict[str, Any] = {name: tensor for name, tensor in tensors.items() if not name.startswith(_PAST)}
    past = [tensor for name, tensor in tensors.items() if name.startswith(_PAST)]
    if "use_cache" in inspect.signature(model.forward).parameters or past:
        arguments["use_cache"] = bool(past)
    if past:
        arguments[_PAST] = cache = transformers.DynamicCache()  # with no configuration, no layer drops old tokens
        for number in range(len(past) // 2):
            cache.update(past[2 * number], past[2 * number + 1], number)
    results = tensors_in(model(**arguments, return_dict=True))
    if "input_ids" in tensors:
        results.pop("pooler_output", None)  # a remnant of pretraining
    if any(name.endswith("logits") for name in results):
        results = {name: tensor for name, tensor in results.items() if "hidden_state" not in name}
    for number, layer in enumerate(cache.layers if past else ()):
        results |= {f"present.{number}.key": layer.keys, f"present.{number}.value": layer.values}
    return results
