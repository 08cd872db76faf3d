"""Tiny models of transformers, with random weights. Only tests marked `ml` may call these."""

ENCODER = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 64}
TEXT = ENCODER | {"vocab_size": 100, "bos_token_id": 1, "eos_token_id": 2}


def tiny(architecture, **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**settings)).eval()
    with torch.no_grad():  # a new model's biases are 0 and its norms 1, which would hide mistakes
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def tokens(batch, length):
    import torch

    ids = torch.randint(3, 100, (batch, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    mask[1:, length // 2 + 1 :] = 0
    return {"input_ids": ids, "attention_mask": mask}
