"""Fine-tune distilgpt2 on a text file with LoRA, and save a model that transformers loads.

python examples/finetune.py notes.txt --output tuned
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import graphc as gc


def with_lora(model, suffixes, rank, rng):
    """The model with `weight + a @ b` for each weight whose name has one of the suffixes; and all a and b."""
    changed, adapters = {}, []
    for name, weight in model.named_parameters():
        if name.endswith(tuple(suffixes)) and weight.ndim == 2:
            rows, columns = weight.shape
            a = gc.Parameter(rng.standard_normal((rows, rank), "float32") / rows**0.5)
            b = gc.Parameter(np.zeros((rank, columns), "float32"))
            changed[name] = weight + a @ b
            adapters += [a, b]
    if not adapters:
        raise gc.UsageError(f"no matrix's name ends in {' or '.join(suffixes)}; choose some with --weights")
    return model.with_weights(changed), adapters


def finetune(options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = np.array(tokenizer(options.text.read_text("utf-8-sig"), verbose=False).input_ids)
    if len(tokens) < 2:
        raise gc.UsageError(f"{options.text} has too little text to learn from")
    module = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    example = {"input_ids": torch.zeros(2, 4, dtype=torch.int64), "use_cache": False}
    model = gc.from_torch(module, example, dynamic={"input_ids": {0: "batch", 1: "seq"}})
    rng = np.random.default_rng(options.seed)
    tuned, adapters = with_lora(model, options.weights, options.rank, rng)

    ids, targets = (gc.input(name, ("batch", "seq"), gc.int64) for name in ("ids", "targets"))
    loss = gc.nn.cross_entropy(tuned(ids)["logits"].flatten(0, 1), targets.flatten())
    step = gc.compile(loss, options.device, updates=gc.optim.AdamW(adapters, lr=options.lr).updates(loss))
    length = min(options.length, len(tokens) - 1)
    for number in range(1, options.steps + 1):
        rows = tokens[rng.integers(len(tokens) - length, size=(options.batch, 1)) + np.arange(length + 1)]
        value = step(ids=rows[:, :-1], targets=rows[:, 1:])
        if number in (1, options.steps) or number % 10 == 0:
            print(f"step {number}: loss {value:.3f}", flush=True)

    # A changed weight is a formula, so its value has the adapters merged in.
    module.load_state_dict({name: torch.from_dlpack(weight) for name, weight in tuned.state_dict().items()})
    module.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)
    print(f"Saved. Load it with transformers.AutoModelForCausalLM.from_pretrained({str(options.output)!r})")


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--output", type=Path, default=Path("tuned"), help="a new or empty folder")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument(
        "--weights", nargs="+", default=["c_attn.weight", "c_proj.weight"], help="names' ends"
    )
    for name, default in {"rank": 8, "steps": 100, "batch": 4, "length": 64}.items():
        parser.add_argument(f"--{name}", type=positive, default=default)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", help="one of `graphc devices`")
    options = parser.parse_args(arguments)
    try:
        if options.output.exists() and any(options.output.iterdir()):
            raise gc.UsageError(f"{options.output} is not empty; choose another --output")
        finetune(options)
    except UnicodeDecodeError as error:
        sys.exit(f"error: {options.text} is not UTF-8 text: {error}")
    except (gc.GraphcError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
