import json
import sys

import numpy as np
import pytest
import torch

import graphc as gc
from examples import embed

SENTENCES = [
    "The train to Zürich is late again.",
    "Knead the dough, let it rise, and put it in a hot oven.",
    "Yes",
]
QUERY = "How do I bake bread?"


@pytest.fixture(scope="module")
def folder():
    return embed.model_folder(embed.DEFAULT_MODEL)


def pooled(model, ids, mask):
    with torch.no_grad():
        states = model(input_ids=ids, attention_mask=mask).last_hidden_state
    means = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    return torch.nn.functional.normalize(means).numpy()


def test_embeddings_equal_those_of_transformers(folder, capsys):
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    embedder = embed.Embedder(folder)
    compilations = embedder.program.stats.compilations
    many = [f"{'very ' * (count % 5)}good {count}" for count in range(embed.BATCH_SIZE + 2)]
    for sentences in (SENTENCES, [QUERY], many, ["word " * 300]):
        tokens = tokenizer(sentences, padding=True, truncation=True, max_length=256, return_tensors="pt")
        expected = pooled(model, tokens["input_ids"], tokens["attention_mask"])
        assert gc.testing.nmse(expected, embedder(sentences)) < 1e-9
    assert embedder.program.stats.compilations == compilations
    assert "only the first 256 tokens of 1 long" in capsys.readouterr().err


def test_a_model_of_other_sizes_equals_transformers(device, rng):
    from transformers import BertConfig, BertModel

    config = embed.Config(50, 16, 1, 2, 24, max_position_embeddings=20)
    ours, theirs = embed.MiniLM(config), BertModel(BertConfig(**vars(config)), add_pooling_layer=False).eval()
    theirs.load_state_dict({name: torch.tensor(leaf.numpy()) for name, leaf in ours.state_dict().items()})
    program = ours.compile(device=device)
    ids, mask = rng.integers(0, 50, (3, 20)), np.arange(20) < [[20], [1], [7]]
    expected = pooled(theirs, torch.tensor(ids), torch.tensor(mask))
    assert gc.testing.nmse(expected, program(ids=ids, mask=mask)) < 1e-9
    with pytest.raises(gc.ShapeError, match="seq = 21"):
        program(ids=np.ones((1, 21), int), mask=np.ones((1, 21), bool))


def test_the_command_ranks_arguments_and_a_windows_file(folder, tmp_path, capsys):
    path = tmp_path / "sentences.txt"
    path.write_bytes("\r\n\r\n".join(SENTENCES[1::-1]).encode("utf-8-sig"))
    embed.main([QUERY, "--file", str(path), QUERY, "--model", str(folder), "--top", "2"])
    best, second = capsys.readouterr().out.splitlines()
    assert best == f" 1.000  {QUERY}"
    assert second.endswith(f"  {SENTENCES[1]}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([QUERY], "no sentences"),
        ([" ", "a"], "query is empty"),
        ([QUERY, "a", "--top", "0"], "at least 1"),
        ([QUERY, "--file", "absent.txt"], "No such file.*absent.txt"),
        ([QUERY, "--file", "latin.txt"], "latin.txt is not UTF-8"),
        ([QUERY, "--file", "wide.txt"], "wide.txt holds zero bytes"),
        ([QUERY, "a", "--model", "./absent"], "absent is not a folder"),
        ([QUERY, "a", "--model", "not a name"], "cannot be fetched"),
        ([QUERY, "a", "--model", "."], "No such file.*config.json"),
    ],
)
def test_a_wrong_argument_gets_a_message(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "latin.txt").write_bytes(SENTENCES[0].encode("latin-1"))
    (tmp_path / "wide.txt").write_bytes(QUERY.encode("utf-16-le"))
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        embed.main(arguments)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("config.json", "{", "not valid JSON"),
        ("config.json", json.dumps({"model_type": "mpnet"}), "model_type is 'mpnet'"),
        ("config.json", json.dumps({"vocab_size": "many"}), "vocab_size as a positive number"),
        ("tokenizer.json", "", "cannot read .*tokenizer.json"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_damaged_model_gets_a_message(name, contents, message, folder, tmp_path):
    (tmp_path / name).write_text(contents)
    for path in folder.iterdir():
        if path.name != name:
            (tmp_path / path.name).symlink_to(path)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        embed.main([QUERY, "a", "--model", str(tmp_path)])


def test_a_missing_package_is_not_sought_under_the_name_of_another_project(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(SystemExit, match=r"huggingface_hub is missing.*pip install '\.\[hub\]'"):
        embed.main([QUERY, "a"])
