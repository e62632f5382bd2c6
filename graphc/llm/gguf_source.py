"""A GGUF model under transformers' names: its metadata as a config.json, and its tensors as weights."""

from __future__ import annotations

import re
from typing import Any

from graphc.errors import FormatError
from graphc.llm.checkpoint import Stored
from graphc.weights.gguf_file import GgufModel

_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma3": "gemma3_text",
    "phi3": "phi3",
    "smollm3": "smollm3",
}
_PERMUTED = ("llama", "smollm3")  # the converter has reordered the rows of their queries and keys
_REQUIRED = {
    "hidden_size": ("embedding_length", int),
    "intermediate_size": ("feed_forward_length", int),
    "num_hidden_layers": ("block_count", int),
    "num_attention_heads": ("attention.head_count", int),
    "max_position_embeddings": ("context_length", int),
    "rms_norm_eps": ("attention.layer_norm_rms_epsilon", float),
}
_OPTIONAL = {
    "num_key_value_heads": ("attention.head_count_kv", int),
    "head_dim": ("attention.key_length", int),
    "rope_theta": ("rope.freq_base", float),
    "rope_local_base_freq": ("rope.freq_base_swa", float),
    "original_max_position_embeddings": ("rope.scaling.original_context_length", int),
    "no_rope_layers": ("attention.rope_pattern", list[bool]),
    "final_logit_softcapping": ("final_logit_softcapping", float),
    "num_local_experts": ("expert_count", int),
    "num_experts_per_tok": ("expert_used_count", int),
    "moe_intermediate_size": ("expert_feed_forward_length", int),
}
_SCALING = {
    "rope_type": ("rope.scaling.type", str),
    "factor": ("rope.scaling.factor", float),
    "attention_factor": ("rope.scaling.yarn_attn_factor", float),
    "beta_fast": ("rope.scaling.yarn_beta_fast", float),
    "beta_slow": ("rope.scaling.yarn_beta_slow", float),
    "truncate": ("rope.scaling.yarn_truncate", bool),
}
_FACTORS = {
    "factors": "rope_freqs.weight",
    "short_factor": "rope_factors_short.weight",
    "long_factor": "rope_factors_long.weight",
}
_OUTER_NAMES = {"token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head"}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "gate_up", "down")},
}
_OWN_LAYER_NAMES = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "gemma3": {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
}
_TENSOR = re.compile(r"(?:blk\.([0-9]+)\.)?(\w+)\.(weight|bias)")
_GEMMA_27B_LAYERS = 62


def _architecture(model: GgufModel) -> str:
    name: str = model.require("general.architecture", str)
    if name not in _MODEL_TYPES:
        raise FormatError(
            f"{model.path}: its architecture is {name!r:.60}; graphc has {', '.join(_MODEL_TYPES)}"
        )
    if (kind := model.get("general.type", str, "model")) != "model":
        raise FormatError(f"{model.path}: its type is {kind!r:.60}, so it is not a whole model")
    if name != "qwen3moe" and model.get(f"{name}.expert_count", int):
        raise FormatError(f"{model.path}: it is a {name} with experts; graphc has those only in qwen3moe")
    if not model.get(f"{name}.attention.causal", bool, True):
        raise FormatError(f"{model.path}: its attention is not causal, so it does not generate text")
    return name


def _present(model: GgufModel, architecture: str, keys: dict[str, Any]) -> dict[str, Any]:
    values = {name: model.get(f"{architecture}.{key}", kind) for name, (key, kind) in keys.items()}
    return {name: value for name, value in values.items() if value is not None}


def _rope_scaling(model: GgufModel, architecture: str, head_dim: int) -> dict[str, Any] | None:
    scaling = _present(model, architecture, _SCALING)
    if "rope_type" not in scaling and (factor := model.get(f"{architecture}.rope.scale_linear", float)):
        scaling = {"rope_type": "linear", "factor": factor}  # as the first converters wrote it
    for name, tensor in _FACTORS.items():
        if tensor in model.arrays:
            array, format = model.arrays[tensor]
            if format or array.ndim != 1 or len(array) > head_dim:
                raise FormatError(
                    f"{model.path}: '{tensor}' is not a float for each pair of a head's features"
                )
            scaling[name] = array.astype(float).tolist()
    if "long_factor" in scaling:
        gain = model.get(f"{architecture}.rope.scaling.attn_factor", float)
        return scaling | {"rope_type": "longrope", "attention_factor": gain}
    is_scaled = scaling.get("rope_type", "none") != "none"
    if "factors" in scaling:
        if is_scaled:
            raise FormatError(f"{model.path}: it has both rope_freqs.weight and a rope.scaling.type")
        return {"rope_type": "divided", "factors": scaling["factors"]}
    return scaling if is_scaled else None


def _windows(model: GgufModel, architecture: str) -> dict[str, Any]:
    window = model.get(f"{architecture}.attention.sliding_window", int) or None
    if architecture == "llama":
        return {"model_type": "mistral", "sliding_window": window} if window else {}
    if architecture != "gemma3":
        return {"sliding_window": window}
    pattern = model.get("gemma3.attention.sliding_window_pattern", object, 6) if window else 1
    if isinstance(pattern, list):
        kinds = ["sliding_attention" if slides else "full_attention" for slides in pattern]
        return {"sliding_window": window, "layer_types": kinds}
    return {"sliding_window": window, "sliding_window_pattern": pattern}


def settings_of(model: GgufModel) -> dict[str, Any]:
    architecture = _architecture(model)
    settings = {name: model.require(f"{architecture}.{key}", kind) for name, (key, kind) in _REQUIRED.items()}
    for name, (key, _) in _REQUIRED.items():
        if not settings[name] > 0:
            raise FormatError(
                f"{model.path}: its {architecture}.{key} is {settings[name]}, which is not positive"
            )
    if "token_embd.weight" not in model.arrays or model.arrays["token_embd.weight"][0].ndim != 2:
        raise FormatError(f"{model.path}: it has no matrix 'token_embd.weight', so it is not a whole model")
    even_share = settings["hidden_size"] // settings["num_attention_heads"]
    settings |= {
        "model_type": _MODEL_TYPES[architecture],
        "vocab_size": len(model.arrays["token_embd.weight"][0]),
        "tie_word_embeddings": "output.weight" not in model.arrays,
        "num_key_value_heads": settings["num_attention_heads"],
        "head_dim": even_share,
    }
    settings |= _present(model, architecture, _OPTIONAL) | _windows(model, architecture)
    head_dim = settings["head_dim"]
    settings["rope_scaling"] = _rope_scaling(model, architecture, head_dim)
    if (turned := model.get(f"{architecture}.rope.dimension_count", int, head_dim)) != head_dim:
        if architecture in _PERMUTED or not 0 < turned < head_dim:
            raise FormatError(
                f"{model.path}: it turns {turned} of a head's {head_dim} features, which graphc lacks"
            )
        settings["partial_rotary_factor"] = (turned + 0.5) / head_dim  # the product is rounded down
    # The file does not record these, so they are those of the published models, as in llama.cpp.
    if architecture == "gemma3":
        is_27b = settings["num_hidden_layers"] == _GEMMA_27B_LAYERS
        settings |= {"norm_offset": 0, "query_pre_attn_scalar": even_share if is_27b else head_dim}
    if architecture == "qwen3moe":
        settings["norm_topk_prob"] = True
    return settings


def weights_of(model: GgufModel) -> dict[str, Stored]:
    architecture, weights = _architecture(model), {}
    layer_names = _LAYER_NAMES | _OWN_LAYER_NAMES.get(architecture, {})
    for name, (array, format) in model.arrays.items():
        if name in _FACTORS.values():
            continue
        layer, part, kind = match.groups() if (match := _TENSOR.fullmatch(name)) else (None, "", "")
        if not (own := (layer_names if layer else _OUTER_NAMES).get(part)):
            raise FormatError(
                f"{model.path}: a {architecture} model has no place for the tensor {name!r:.80}"
            )
        suffix = "" if part.endswith("_exps") and kind == "weight" else f".{kind}"
        is_permuted = architecture in _PERMUTED and part in ("attn_q", "attn_k")
        weights[(f"layers.{layer}." if layer else "") + own + suffix] = Stored(array, format, is_permuted)
    return weights
