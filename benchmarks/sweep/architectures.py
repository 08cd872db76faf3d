"""Models from transformers' configurations: the widths of a published size, few layers, and random weights."""

import torch
import transformers

_LAYERS = {"num_hidden_layers": 2}
_VOCABULARY = {"vocab_size": 2048}  # cut with the layers, so that the output layer keeps about its share
_TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_TEXT = _LAYERS | _VOCABULARY | _TOKENS
_BASE = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
_SMALL_DECODER = _TEXT | {
    "hidden_size": 896,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": 4864,
    "num_hidden_layers": 1,
}
_EXPERTS = _SMALL_DECODER | {"intermediate_size": 512, "num_experts_per_tok": 2}
_PAIR = {"encoder_layers": 1, "decoder_layers": 1}
_BART = _VOCABULARY | _TOKENS | _PAIR | {"d_model": 768, "encoder_ffn_dim": 3072, "decoder_ffn_dim": 3072}
_BART |= {"encoder_attention_heads": 12, "decoder_attention_heads": 12, "decoder_start_token_id": 2}
_STAGES = {"depths": [1, 1, 2, 1]}

ARCHITECTURES = {
    # Text encoders
    "AlbertModel": _TEXT | _BASE,
    "BertModel": _TEXT,
    "BigBirdModel": _TEXT | {"attention_type": "original_full"},
    "ConvBertModel": _TEXT,
    "DebertaModel": _TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
    "DebertaV2Model": _TEXT
    | _BASE
    | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 256},
    "DistilBertModel": _TEXT,
    "ElectraModel": _TEXT,
    "EsmModel": _TEXT | {"position_embedding_type": "rotary", "hidden_size": 480, "num_attention_heads": 20},
    "MobileBertModel": _TEXT,
    "ModernBertModel": _TEXT | {"cls_token_id": 1, "sep_token_id": 2},
    "MPNetModel": _TEXT,
    "RobertaModel": _TEXT,
    "RoFormerModel": _TEXT,
    "SqueezeBertModel": _TEXT,
    "T5EncoderModel": _VOCABULARY | {"num_layers": 2},
    "CLIPTextModel": _TEXT,
    # Decoders, with a cache
    "BloomForCausalLM": _TEXT | {"hidden_size": 1024, "n_head": 16, "num_hidden_layers": 1},
    "FalconForCausalLM": _TEXT | {"hidden_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 1},
    "Gemma2ForCausalLM": _SMALL_DECODER,
    "Gemma3ForCausalLM": _TEXT
    | {"hidden_size": 640, "num_attention_heads": 4, "num_key_value_heads": 1, "intermediate_size": 2048},
    "GPT2LMHeadModel": _TEXT,
    "GPTBigCodeForCausalLM": _TEXT,
    "GPTJForCausalLM": _TEXT | {"n_embd": 1024, "n_head": 16, "rotary_dim": 32, "num_hidden_layers": 1},
    "GPTNeoXForCausalLM": _TEXT | _BASE,
    "LlamaForCausalLM": _TEXT
    | {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536},
    "MistralForCausalLM": _SMALL_DECODER,
    "MixtralForCausalLM": _EXPERTS | {"num_local_experts": 8},
    "Olmo2ForCausalLM": _SMALL_DECODER,
    "OPTForCausalLM": _TEXT,
    "PhiForCausalLM": _TEXT | _BASE,
    "Phi3ForCausalLM": _SMALL_DECODER,
    "Qwen2ForCausalLM": _SMALL_DECODER,
    "Qwen3ForCausalLM": _SMALL_DECODER,
    # Encoders with decoders
    "BartForConditionalGeneration": _BART,
    "T5ForConditionalGeneration": _VOCABULARY | {"num_layers": 1, "decoder_start_token_id": 0},
    "WhisperModel": _VOCABULARY | _TOKENS | _PAIR | {"decoder_start_token_id": 1},
    # Pictures and video
    "BeitModel": _LAYERS | {"use_relative_position_bias": True},
    "CLIPVisionModel": _LAYERS,
    "ConvNextModel": _STAGES,
    "ConvNextV2Model": _STAGES,
    "CvtModel": {"depth": [1, 2, 3]},
    "Dinov2Model": _LAYERS,
    "EfficientNetModel": {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 224, "hidden_dim": 1280},
    "FocalNetModel": _STAGES,
    "LevitModel": {"depths": [1, 1, 1]},
    "MobileNetV1Model": {},
    "MobileNetV2Model": {},
    "MobileViTModel": {},
    "PoolFormerModel": _STAGES,
    "RegNetModel": _STAGES,
    "ResNetModel": _STAGES,
    "SegformerForSemanticSegmentation": {"depths": [1, 1, 1, 1]},
    "SiglipVisionModel": _LAYERS,
    "SwinModel": {"depths": [2, 2, 2, 1]},
    "VideoMAEModel": {"num_hidden_layers": 1, "num_frames": 4},
    "ViTModel": _LAYERS,
    # Sound
    "ASTModel": {"num_hidden_layers": 1, "max_length": 256},
    "Wav2Vec2Model": _LAYERS,
    "WavLMModel": _LAYERS,
}


def architecture(name: str) -> tuple[torch.nn.Module, None]:
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**ARCHITECTURES[name]))
    with torch.no_grad():  # a new model's biases are 0 and its norms 1, which exporters fold away
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
        if norms := [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]:
            for norm in norms:  # without true statistics the activations shrink to denormals, which are slow
                norm.momentum, norm.weight[:] = None, 1 + norm.weight / 10
            model.train()(torch.randn(2, 3, 224, 224))
    return model.eval(), None
