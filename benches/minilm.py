"""The sentence embeddings of examples/embed.py against transformers' on PyTorch, from token ids."""

from __future__ import annotations

import argparse
import runpy
import sys
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
from harness import Contender

import graphc as gc

example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "embed.py"))


def _shape(text: str) -> tuple[int, int]:
    batch, seq = map(harness.positive, text.split("x"))
    return batch, seq


def bench(options: argparse.Namespace) -> None:
    import torch
    import transformers

    try:
        folder = example["model_folder"](options.model)
        config = example["Config"].from_dict(example["read_settings"](folder / "config.json", required=True))
    except (example["Mistake"], OSError) as error:
        sys.exit(f"error: {error}")
    model = example["MiniLM"](config)
    model.load_published(gc.load_weights(folder))
    program = model.compile(device=options.device, threads=options.threads)

    torch.set_num_threads(options.threads)
    torch.set_float32_matmul_precision("highest")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    place = "cuda" if options.device.startswith("opencl") and torch.cuda.is_available() else "cpu"
    print(f"transformers {transformers.__version__}, PyTorch {torch.__version__} on {place}")
    peers = {
        f"PyTorch, {attention} attention": transformers.BertModel.from_pretrained(
            folder, attn_implementation=attention, add_pooling_layer=False, dtype=torch.float32
        ).to(place)
        for attention in ("sdpa", "eager")
    }

    @torch.inference_mode()
    def embed(peer: Any, ids: Any, mask: Any) -> Any:
        """From the host and back to it, as the program's call."""
        ids, mask = torch.from_numpy(ids).to(place), torch.from_numpy(mask).to(place)
        states = peer(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1)).cpu().numpy()

    board = harness.Scoreboard(f"{options.model}, float32", "tokens/s")
    for batch, seq in options.shapes:
        ids = np.random.default_rng(0).integers(config.vocab_size, size=(batch, seq))
        mask = np.ones((batch, seq), bool)
        contenders = {name: Contender(partial(embed, peer, ids, mask)) for name, peer in peers.items()}
        contenders["graphc"] = Contender(partial(program, ids=ids, mask=mask))
        case = f"{batch} x {seq} tokens"
        board.add(case, harness.race(case, contenders, options, tolerance=1e-9), batch * seq)
    board.show()


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    harness.add_counts(parser, warmups=5, runs=10)
    parser.add_argument("--model", default=example["DEFAULT_MODEL"], help="a folder or a hub name")
    parser.add_argument(
        "--shapes", type=_shape, nargs="+", default=[(1, 16), (1, 128), (32, 128)], help="each BATCHxTOKENS"
    )
    harness.start(bench, parser)
