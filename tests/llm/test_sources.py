"""Opening a model from a folder, a GGUF file or the hub."""

import fnmatch
import json
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest

from graphc.errors import FormatError, UsageError
from graphc.llm.checkpoint import Checkpoint, Precision
from graphc.llm.config import Config
from graphc.llm.sources import open_source
from graphc.llm.transformer import Transformer
from tests.llm import families
from tests.weights.gguf_files import written

METADATA = {
    "embedding_length": 32,
    "feed_forward_length": 64,
    "block_count": 2,
    "context_length": 96,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 100.0,
}
ROPE = {"rope_type": "default", "rope_theta": 100.0}
FIRST = {"original_max_position_embeddings": 24}
SCALED = {"rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 24}
FACTORS = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
# For each architecture: the family, its config.json, and what llama.cpp's converter makes of that.
CASES = {
    "llama": ("mistral", {"sliding_window": 7}, {"attention.sliding_window": 7}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}, {"attention.rope_pattern": [True, False]}),
    "qwen2": (
        "qwen2",
        {"rope_parameters": ROPE | {"rope_type": "yarn", "factor": 4.0, **FIRST}},
        SCALED | {"rope.scaling.type": "yarn"},
    ),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}, {"attention.key_length": 16}),
    "qwen3moe": (
        "qwen3_moe",
        {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True},
        {"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 16},
    ),
    "gemma3": (
        "gemma3_text",
        {
            "head_dim": 8,
            "query_pre_attn_scalar": 8,
            "sliding_window": 6,
            "sliding_window_pattern": 2,
            "rope_parameters": {"full_attention": ROPE | {"rope_type": "linear", "factor": 4.0}},
        },
        SCALED
        | {
            "rope.scaling.type": "linear",
            "attention.sliding_window": 6,
            "attention.sliding_window_pattern": 2,
        },
    ),
    "phi3": (
        "phi3",
        {
            **FIRST,
            "rms_norm_eps": 1e-6,
            "rope_parameters": ROPE | FACTORS | {"rope_type": "longrope", "partial_rotary_factor": 0.75},
        },
        {
            "rope.scaling.original_context_length": 24,
            "rope.dimension_count": 6,
            "attention.sliding_window": 0,
        },
    ),
}


def tensors_of(model, architecture):
    """Named by the gguf package. `make test-gguf` runs the converter itself."""
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(number, 2), {}
    for name, weight in model.named_parameters():
        parts = {
            name.removesuffix(".weight") + ".weight" if "experts" in name else name: weight.detach().numpy()
        }
        if "experts.gate_up" in name:
            halves = zip(("gate", "up"), np.split(*parts.values(), 2, 1))
            parts = {name.replace("gate_up", part) + ".weight": half.copy() for part, half in halves}
        for name, array in parts.items():
            if architecture in ("llama", "smollm3") and ("q_proj" in name or "k_proj" in name):
                array = array.reshape(-1, 2, 4, 32).swapaxes(1, 2).reshape(array.shape)
            is_shifted = architecture == "gemma3" and "norm" in name
            tensors[names.get_name(name, (".weight", ".bias"))] = array + 1 if is_shifted else array
    if architecture == "phi3":
        tensors |= {f"rope_factors_{name[:-7]}.weight": np.float32(x) for name, x in FACTORS.items()}
    return tensors


def converted(path, architecture="llama", metadata=None, tensors=None):
    metadata = {
        f"{architecture}.{key}": x for key, x in (METADATA | (metadata or {})).items() if x is not None
    }
    tensors = {"token_embd.weight": np.ones((5, 32), np.float32)} | (tensors or {})
    return written(path, tensors, metadata, architecture)


@pytest.mark.parametrize("architecture", CASES)
def test_a_gguf_file_gives_the_logits_of_transformers(tmp_path, architecture):
    family, settings, metadata = CASES[architecture]
    model = families.saved(tmp_path, family, **{"rope_parameters": dict(ROPE)} | settings)
    source = open_source(
        converted(tmp_path / "m.gguf", architecture, metadata, tensors_of(model, architecture))
    )
    ours, ids = (
        Transformer(Checkpoint(Config.from_dict(source.settings), source.weights, Precision())),
        range(30),
    )
    logits = ours(np.array(ids)).numpy(device="reference")
    np.testing.assert_allclose(logits, families.logits(model, ids), atol=2e-4)


def test_blocks_stay_in_the_file_and_rope_freqs_divide(tmp_path):
    tensors = {
        "blk.0.attn_q.weight": (np.zeros((32, 18), np.uint8), "Q4_0"),
        "rope_freqs.weight": np.float32([1, 2, 4, 8]),
    }
    source = open_source(converted(tmp_path / "m.gguf", tensors=tensors))
    stored = source.weights["layers.0.self_attn.q_proj.weight"]
    assert (stored.shape, *stored[1:], stored.array.flags.writeable) == ((32, 32), "Q4_0", True, False)
    assert source.settings["rope_scaling"] == {"rope_type": "divided", "factors": [1, 2, 4, 8]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "mamba"}, "its architecture is 'mamba'; graphc has llama"),
        ({"metadata": {"block_count": None}}, "lacks llama.block_count"),
        ({"metadata": {"attention.head_count": 0}}, "head_count is 0"),
        ({"metadata": {"attention.head_count_kv": [2, 1]}}, "head_count_kv must be int"),
        ({"metadata": {"expert_count": 8}}, "a llama with experts"),
        ({"metadata": {"attention.causal": False}}, "not causal"),
        ({"metadata": {"rope.dimension_count": 4}}, "turns 4 of a head's 8"),
        ({"tensors": {"blk.0.ssm_a": np.float32([1])}}, "no place for the tensor 'blk.0.ssm_a'"),
        ({"tensors": {"token_embd.weight": np.float32([1])}}, "no matrix 'token_embd.weight'"),
    ],
)
def test_what_graphc_lacks_in_a_gguf_file_is_named(tmp_path, options, message):
    with pytest.raises(FormatError, match=message):
        open_source(converted(tmp_path / "m.gguf", **options))


def test_a_folder_is_mapped_and_needs_no_tokenizer(tmp_path):
    model = families.saved(tmp_path, shard="20KB")
    converted(tmp_path / "beside.gguf")
    source = open_source(tmp_path)
    assert source.settings == json.loads((tmp_path / "config.json").read_text())
    for name, weight in model.state_dict().items():
        np.testing.assert_array_equal(source.weights[name].array, weight)
        assert not source.weights[name].array.flags.writeable
    with pytest.raises(FormatError, match=r"no tokenizer\.json"):
        source.codec()
    with pytest.raises(UsageError, match="pass its folder"):
        open_source(tmp_path / "config.json")


def test_a_folder_of_one_gguf_model_opens_even_with_a_config(tmp_path, monkeypatch):
    with pytest.raises(FormatError, match=r"neither a config\.json nor a GGUF file"):
        open_source(tmp_path)
    converted(tmp_path / "Model é [1].GGUF")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert open_source("~").settings["vocab_size"] == 5
    (tmp_path / "config.json").write_text("{}")
    assert open_source(tmp_path).settings["vocab_size"] == 5


class Hub:
    """One repository, me/model, in a folder."""

    def __init__(self, folder):
        self.folder, self.cache, self.asked = folder / "hub", folder / "cache", []
        self.folder.mkdir()

    def list_repo_files(self, repository):
        self.asked.append(repository)
        if repository != "me/model":
            raise OSError("404")
        return [str(path.relative_to(self.folder)) for path in self.folder.rglob("*.*")]

    def snapshot_download(self, repository, allow_patterns, tqdm_class=None):
        for name in self.list_repo_files(repository):
            if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns):
                (self.cache / name).parent.mkdir(parents=True, exist_ok=True)
                (self.cache / name).write_bytes((self.folder / name).read_bytes())
        return self.cache

    def hf_hub_download(self, repository, filename):
        return self.snapshot_download(repository, [filename]) / filename

    def fetched(self):
        return sorted(path.name for path in self.cache.rglob("*.*"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    own = Hub(tmp_path)
    for name in ("list_repo_files", "snapshot_download", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, name, getattr(own, name))
    monkeypatch.chdir(tmp_path)
    return own


def test_the_hub_gives_only_the_files_of_a_model_that_graphc_has(hub):
    families.saved(hub.folder)
    converted(hub.folder / "m.gguf")
    config = (hub.folder / "config.json").read_text()
    (hub.folder / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(FormatError, match="'bert'"):
        open_source("me/model")
    assert hub.fetched() == ["config.json"]
    (hub.folder / "config.json").write_text(config)
    assert open_source("me/model").settings["vocab_size"] == 260
    assert hub.fetched() == ["config.json", "generation_config.json", "model.safetensors"]


def test_a_repository_of_gguf_files_lists_its_models(hub):
    (hub.folder / "Q8").mkdir()
    tensors = {name: np.ones((5, 32), np.float32) for name in ("token_embd.weight", "output.weight")}
    metadata = {f"llama.{key}": value for key, value in METADATA.items()}
    written(hub.folder / "Q8" / "m.gguf", tensors, metadata, split_max_tensors=1)
    assert len(open_source("me/model").weights) == 2
    converted(hub.folder / "m[4].gguf")
    for name in ("me/model", "me/model/typo.gguf"):
        with pytest.raises(
            UsageError, match=r"one of:\n  me/model/Q8/m-00001-of-00002.gguf\n  me/model/m\[4"
        ):
            open_source(name)
    assert len(hub.fetched()) == 2 and len(open_source("me/model/m[4].gguf").weights) == 1


def test_a_mistyped_path_is_not_a_failure_of_the_hub(hub):
    for path in [
        "m.gguf",
        "models/m.gguf",
        "./me/model",
        "/me/model",
        "~/me",
        "a/b/c",
        Path("me/model"),
        "C:\\m",
    ]:
        with pytest.raises(UsageError, match=r"^there is no file or folder"):
            open_source(path)
    assert not hub.asked
    with pytest.raises(UsageError, match=r"^there is no file or folder hub/typo$"):
        open_source("hub/typo")
    with pytest.raises(UsageError, match="no file or folder, and cannot be fetched from the hub: 404"):
        open_source("me/typo")
    with pytest.raises(UsageError, match="not None"):
        open_source(None)
