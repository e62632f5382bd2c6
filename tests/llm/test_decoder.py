"""The families against transformers, and the decoder's batches, at the level of tokens."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

import numpy as np
import pytest
import torch
import transformers

import graphc as gc
from graphc import llm
from graphc.llm.config import Config
from graphc.llm.sampling import Sampling, chosen
from tests.llm.families import FAMILIES, SIZES, greedy, logits, saved


def decoded(decoder, prompts, counts, sampling=None):
    sampling = sampling or Sampling()
    texts = [decoder.text(prompt, count, sampling) for prompt, count in zip(prompts, counts)]
    for _ in decoder.run(texts, sampling):
        pass
    return [text.new_tokens for text in texts]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, saved(folder, max_position_embeddings=1400)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_familys_greedy_tokens_equal_those_of_transformers(kind, device, tmp_path, rng):
    """Four prompts take turns at two slots. The second crosses longrope's short length as it goes."""
    dtype = torch.bfloat16 if kind == "llama" else torch.float32
    theirs, ids = saved(tmp_path, kind, dtype=dtype, **FAMILIES[kind]), rng.integers(260, size=40).tolist()
    model = llm.load(tmp_path, device, batch=2, dtype="float32")
    prompts, counts = [ids[:1], ids[:20], ids[7:], ids[:5]], [9, 8, 3, 4]
    assert decoded(model.decoder, prompts, counts) == list(map(greedy, [theirs] * 4, prompts, counts))
    assert model.program.stats.syncs == 1
    if device == "reference":
        assert gc.testing.nmse(logits(theirs, ids), model.network(gc.tensor(ids)).numpy(device=device)) < 1e-9


@pytest.mark.parametrize(
    "settings",
    [
        {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "num_key_value_heads": 4, "shard": "20KB"},
        {"num_key_value_heads": 1, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {"kind": "qwen2", "rms_norm_eps": 0.1, "hidden_act": "gelu"},
        {"kind": "phi3", "sliding_window": 4, "dtype": torch.float16},
        {
            "rope_parameters": {
                "rope_type": "yarn", "factor": 4.0, "rope_theta": 50.0, "mscale": 2.0, "mscale_all_dim": 1.0,
                "beta_fast": 3.0, "truncate": False, "original_max_position_embeddings": 24,
            }
        },
    ],
)  # fmt: skip
def test_variants_give_the_logits_of_transformers(settings, tmp_path, rng):
    theirs, ids = saved(tmp_path, **settings), rng.integers(260, size=48)
    found = llm.load(tmp_path, "reference").network(gc.tensor(ids)).numpy(device="reference")
    assert gc.testing.nmse(logits(theirs, ids), found) < 1e-9


@pytest.mark.parametrize("kind", FAMILIES)
def test_what_a_config_leaves_out_or_says_in_older_words_is_read_as_transformers_reads_it(kind):
    given = SIZES | {
        "num_hidden_layers": 30,
        "rope_theta": 500,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    }
    del given["max_position_embeddings"]
    if kind == "phi3":
        del given["rope_scaling"]
    whole = json.loads(transformers.AutoConfig.for_model(kind, **given).to_json_string(use_diff=False))
    assert Config.from_dict(given | {"model_type": kind}) == Config.from_dict(whole)


def test_the_cache_serves_later_prompts_and_grows(tiny, rng, monkeypatch):
    decoder, long = llm.load(tiny[0], "cpu").decoder, rng.integers(260, size=1100).tolist()
    program, counts = decoder.program, []
    monkeypatch.setattr(gc.Program, "__init__", None)
    monkeypatch.setattr(
        decoder, "program", lambda values: counts.append(values["ids"].size) or program(values)
    )
    # Afresh, then in prompts that extend, repeat, cut short and leave what the cache holds.
    for prompt, ran in [
        (long[:19], 19),
        (long[:70], 51),
        (long[:70], 1),
        (long[:33], 1),
        ([*long[:7], 1, 2], 2),
    ]:
        counts.clear()
        assert decoded(decoder, [prompt], [3]) == [greedy(tiny[1], prompt, 3)]
        assert counts == [ran, 1, 1]
    monkeypatch.setattr("graphc.llm.decoder._ROOM_AHEAD", 1)
    for prompt in (long[:254], long):
        assert decoded(decoder, [prompt], [5]) == [greedy(tiny[1], prompt, 5)]
    assert len(list(decoder.generate(long + long[:290]))) == 10


@pytest.mark.parametrize(("kind", "bits"), [("llama", None), ("gemma3_text", 8), ("qwen3_moe", 4)])
def test_on_the_cpu_a_text_has_the_same_bits_alone_and_in_any_batch(kind, bits, tmp_path, rng):
    saved(tmp_path, kind, **FAMILIES[kind])
    decoder, sampling = (
        llm.load(tmp_path, "cpu", bits, batch=9).decoder,
        Sampling(1.5, 50, 0.9, 0.01, 1.3, seed=1),
    )
    prompts, counts = (
        [rng.integers(260, size=size).tolist() for size in range(1, 60, 5)],
        rng.integers(1, 20, 12),
    )

    def rows_of_logits(prompts, counts):
        texts = [decoder.text(prompt, count, sampling) for prompt, count in zip(prompts, counts)]
        kept = list(decoder._cache.updates)[-1]
        found = {text: [] for text in texts}
        for text in decoder.run(texts, sampling):
            slot = [own.text for own in decoder._slots].index(text)
            found[text].append((text.tokens[-1], kept.numpy()[slot].tobytes()))
        return list(found.values())

    assert rows_of_logits(prompts, counts) == [rows_of_logits([x], [n])[0] for x, n in zip(prompts, counts)]


def test_streams_that_take_turns_keep_their_own_slots(tiny, monkeypatch):
    decoder, counts = llm.load(tiny[0], "cpu").decoder, []
    prompts, program = [[1] * 9, [2] * 600, [3, 4]], decoder.program
    streams = [
        decoder.run([decoder.text(prompt, 6) for prompt in own]) for own in (prompts[::2], prompts[1:2])
    ]
    for stream in streams * 3:  # the cache grows for the second, once
        next(stream)
    monkeypatch.setattr(decoder, "program", lambda x: counts.append(x["ids"].shape[1]) or program(x))
    texts = dict.fromkeys(text for turn in zip_longest(*streams) for text in turn if text)
    assert set(counts) == {1} and not decoder._claims
    assert sorted(text.tokens for text in texts) == [x + greedy(tiny[1], x, 6) for x in prompts]


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_p": 0.5}])
def test_a_nan_in_the_logits_is_an_error_and_spoils_no_later_text(device, options, tmp_path):
    theirs = saved(tmp_path)
    theirs.model.embed_tokens.weight.data[9] = np.nan
    theirs.save_pretrained(tmp_path)
    decoder = llm.load(tmp_path, device).decoder
    with pytest.raises(gc.NaNError, match="after 5 tokens"):
        decoded(decoder, [[1, 2, 3, 4, 9], [5]], [3, 3], Sampling(**options))
    assert decoded(decoder, [[1, 2, 3]], [3]) == [greedy(theirs, [1, 2, 3], 3)]


@pytest.mark.parametrize("batch", [2, 32])
def test_streams_and_threads_may_take_turns_at_one_decoder(tiny, batch):
    decoder, prompts = llm.load(tiny[0], "cpu", batch=batch).decoder, [[1, 2, 3], [1, 2, 9, 9], [7]]
    expected, streams = (
        [greedy(tiny[1], prompt, 6) for prompt in prompts],
        list(map(decoder.generate, prompts)),
    )
    assert np.transpose([list(map(next, streams)) for _ in range(6)]).tolist() == expected
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda prompt: decoded(decoder, [prompt], [6])[0], prompts)) == expected


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_a_step_neither_copies_the_cache_nor_launches_much(tiny, device):
    program = llm.load(tiny[0], device).program
    assert program.explain().count("in place") == 3
    assert program.peak_memory(texts=1, tokens=1, first=0, keys=999, slots=1, length=999) < 4 * 999
    assert program.stats.kernels <= 10 * 2 + 8


@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("cpu", {"temperature": 0.5}),
        ("cpu", {"temperature": 1e-60, "top_p": 1e-60}),
        ("cpu", {"temperature": 2, "top_k": 3}),
        ("cpu", {"temperature": 1e300, "top_k": 3}),
        ("cpu", {"temperature": 9, "min_p": 1}),
        ("cpu", {"temperature": 1, "top_p": 0.7}),
        ("cpu", {"temperature": 1, "min_p": 0.3, "top_k": 99}),
        ("cpu", {"repetition_penalty": 3}),
        ("opencl", {"temperature": 2, "top_k": 6, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.5}),
    ],
)
def test_draws_follow_the_distribution_of_transformers(device, options, rng):
    count, scores, history = (
        4000,
        np.log([[1.1, 5, 0.9, 3, 0.2, 2, 1e-30, 0.4]], dtype="float32"),
        [[1, 2, 1]],
    )
    steps = Sampling(**options).steps
    values = steps | {"history": history * count, "key": rng.integers(2**63, size=(count, 1))}
    program = gc.compile(chosen(gc.tensor(scores.repeat(count, 0)), frozenset(steps)), device)
    found = np.bincount(program({name: values[name] for name in program.inputs}), minlength=8) / count
    expected = torch.tensor(scores).double()
    for name, step in [
        ("repetition_penalty", lambda x: transformers.RepetitionPenaltyLogitsProcessor(float(x))),
        ("temperature", lambda x: transformers.TemperatureLogitsWarper(float(x))),
        ("top_k", transformers.TopKLogitsWarper),
        ("top_p", transformers.TopPLogitsWarper),
        ("min_p", transformers.MinPLogitsWarper),
    ]:
        expected = step(options[name])(torch.tensor(history), expected) if name in options else expected
    expected = (expected * (1 if "temperature" in options else 1e9)).softmax(-1)[0].numpy()
    np.testing.assert_allclose(found, expected, atol=0.03)
    assert not found[expected == 0].any()
