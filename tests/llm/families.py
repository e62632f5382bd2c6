"""Small random models of transformers', and what it makes of a prompt."""

import torch
import transformers

SIZES = {
    "vocab_size": 260, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 96, "bos_token_id": 257,
    "eos_token_id": 256, "pad_token_id": 256,
}  # fmt: skip
FIRST_LENGTH = {"original_max_position_embeddings": 24}
FAMILIES = {
    "llama": {
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0,
            "high_freq_factor": 4.0, **FIRST_LENGTH,
        },
    },
    "mistral": {"sliding_window": 7},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {
        "head_dim": 16,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, **FIRST_LENGTH},
    },
    "qwen3_moe": {
        "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True,
        "mlp_only_layers": [0],
    },
    "gemma3_text": {
        "head_dim": 16, "sliding_window": 6, "sliding_window_pattern": 2, "query_pre_attn_scalar": 9,
        "final_logit_softcapping": 5.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {
        **FIRST_LENGTH,
        "rope_parameters": {
            "rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0],
        },
    },
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9},
}  # fmt: skip


def saved(folder, kind="llama", shard="1GB", dtype=torch.float32, **settings):
    """It is written into `folder` in `dtype`, and given in float32."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        weight.data = weight.data.normal_(1.0 if "norm" in name else 0.0, 0.3).to(dtype)
    model.save_pretrained(folder, max_shard_size=shard)
    for weight in model.parameters():
        weight.data = weight.data.float()
    return model


@torch.no_grad()
def logits(model, ids):
    return model(torch.tensor([list(ids)])).logits[0].numpy()


def greedy(model, prompt, count):
    """Without a cache, and without stopping."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(logits(model, ids)[-1].argmax()))
    return ids[len(prompt) :]
