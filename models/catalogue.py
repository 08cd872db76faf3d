"""The models that `make.py` knows."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Recipe:
    repository: str | None  # on the Hugging Face hub; None for random weights
    architecture: str = ""  # a class of transformers
    task: str = "encode"  # or "score" (a decoder), "generate" (a decoder with its cache), "image", "speech"
    config: dict = field(default_factory=dict)  # where the repository has none that transformers reads
    tiny: dict = field(default_factory=dict)  # a two-layer configuration for debugging
    file: str | None = None  # an ONNX file that the repository already has


_BERT = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128}
_TEXT = {"vocab_size": 200, "bos_token_id": 1, "eos_token_id": 2}
_GPT2 = {**_TEXT, "n_layer": 2, "n_embd": 64, "n_head": 4, "n_positions": 160}
_RESNET18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}

RECIPES = {
    "bert-base": Recipe("google-bert/bert-base-uncased", "BertModel", tiny=_BERT | _TEXT),
    "distilbert": Recipe(
        "distilbert/distilbert-base-uncased",
        "DistilBertModel",
        tiny={**_TEXT, "n_layers": 2, "dim": 64, "n_heads": 4, "hidden_dim": 128},
    ),
    "roberta": Recipe("FacebookAI/roberta-base", "RobertaModel", tiny=_BERT | _TEXT | {"type_vocab_size": 1}),
    "minilm": Recipe("sentence-transformers/all-MiniLM-L6-v2", "BertModel", tiny=_BERT | _TEXT),
    "minilm-xenova": Recipe("Xenova/all-MiniLM-L6-v2", file="onnx/model.onnx"),
    "minilm-xenova-quantized": Recipe("Xenova/all-MiniLM-L6-v2", file="onnx/model_quantized.onnx"),
    "t5-small-encoder": Recipe(
        "google-t5/t5-small",
        "T5EncoderModel",
        tiny={"vocab_size": 200, "num_layers": 2, "d_model": 64, "num_heads": 4, "d_kv": 16, "d_ff": 128},
    ),
    "whisper-tiny-encoder": Recipe("openai/whisper-tiny", "WhisperModel", "speech"),
    "gpt2": Recipe("openai-community/gpt2", "GPT2LMHeadModel", "score", tiny=_GPT2),
    "gpt2-cache": Recipe("openai-community/gpt2", "GPT2LMHeadModel", "generate", tiny=_GPT2),
    "smollm2-cache": Recipe(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "LlamaForCausalLM",
        "generate",
        tiny=_BERT | _TEXT | {"num_key_value_heads": 2, "tie_word_embeddings": True},
    ),
    "vit-base": Recipe(
        "google/vit-base-patch16-224",
        "ViTForImageClassification",
        "image",
        tiny=_BERT | {"image_size": 32, "patch_size": 8, "num_labels": 10},
    ),
    "resnet50": Recipe("microsoft/resnet-50", "ResNetForImageClassification", "image"),
    "resnet18": Recipe("timm/resnet18.a1_in1k", "ResNetForImageClassification", "image", _RESNET18),
    "mobilenet-v2-random": Recipe(
        None, "MobileNetV2ForImageClassification", "image", {"num_labels": 1000, "tf_padding": False}
    ),
}
