"""LoRA adapters as peft itself makes and saves them."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def save_adapter(base, folder, vocabulary=None, strength=0.1, safe=True, **config):
    """Returns peft's model, in which everything that can be trained has moved."""
    torch.manual_seed(5)
    model = AutoModelForCausalLM.from_pretrained(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}
    model = get_peft_model(model, LoraConfig(**usual | config)).eval()
    with torch.no_grad():
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter += strength * torch.randn_like(parameter)
    model.save_pretrained(folder, safe_serialization=safe)
    return model
