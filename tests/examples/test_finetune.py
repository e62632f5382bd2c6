import pytest
import torch
import transformers

from examples import finetune

TEXT = "The ferry leaves at seven, and the café closes at six. " * 12


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """distilgpt2's tokenizer, over a model of its kind."""
    folder = tmp_path_factory.mktemp("small")
    transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(folder)
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, initializer_range=0.2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def test_transformers_loads_a_model_that_has_learnt_in_low_rank(small, tmp_path):
    (text := tmp_path / "notes.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    flags = f"--model {small} --output {tmp_path / 'tuned'} --steps 30 --length 16 --rank 2 --lr 0.03"
    finetune.main([str(text), *flags.split()])
    old, new = (transformers.AutoModelForCausalLM.from_pretrained(x) for x in (small, tmp_path / "tuned"))
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")(TEXT, return_tensors="pt").input_ids
    assert new(ids[:, :16], labels=ids[:, :16]).loss < old(ids[:, :16], labels=ids[:, :16]).loss - 0.5
    changes = {name: x - old.state_dict()[name] for name, x in new.state_dict().items()}
    ranks = [torch.linalg.matrix_rank(x, atol=1e-4) for x in changes.values() if x.any()]
    assert ranks == [2, 2, 2]


@pytest.mark.parametrize(
    ("content", "output", "complaint"),
    [
        (TEXT.encode("utf-16"), "new", "not UTF-8"),
        (b"", "new", "too little text"),
        (b"a b c", ".", "is not empty"),
    ],
)
def test_bad_input_is_named(small, tmp_path, content, output, complaint):
    (text := tmp_path / "notes.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=complaint):
        finetune.main([str(text), "--model", str(small), "--output", str(tmp_path / output)])
