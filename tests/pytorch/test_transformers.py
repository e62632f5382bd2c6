"""Small models from transformers, compiled as its documentation writes it."""

import pytest
import torch
import transformers as hf

import graphc as gc

TOKENS = {"vocab_size": 60, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def gpt2():
    config = hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, initializer_range=0.5, **TOKENS)
    ids = torch.tensor([[0, 0, 7, 9], [5, 6, 7, 8]])
    return hf.GPT2LMHeadModel(config), {"input_ids": ids, "attention_mask": (ids > 0).long()}


def t5():
    config = hf.T5Config(
        d_model=16,
        d_kv=8,
        d_ff=16,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
        initializer_factor=10.0,
        **TOKENS,
    )
    return hf.T5ForConditionalGeneration(config), {"input_ids": torch.tensor([[5, 6, 7, 8]])}


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = hf.WhisperConfig(
        d_model=16,
        num_mel_bins=8,
        max_source_positions=10,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        init_std=0.5,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **TOKENS,
    )
    return hf.WhisperForConditionalGeneration(config), {"input_features": torch.randn(1, 8, 20)}


@pytest.mark.parametrize(("make", "cache"), [(gpt2, None), (gpt2, "static"), (t5, None), (whisper, "static")])
def test_generate_gives_eagers_tokens(compiled, make, cache):
    model, inputs = make()
    model.eval().generation_config.cache_implementation = cache
    expected, before = model.generate(**inputs, min_new_tokens=10, max_new_tokens=10), gc.pytorch.programs()
    model.forward = compiled(model.forward)
    assert torch.equal(model.generate(**inputs, min_new_tokens=10, max_new_tokens=10), expected)
    assert len(expected[0, -10:].unique()) > 1
    assert 1 <= len([program for program in gc.pytorch.programs() if program not in before]) <= 3
