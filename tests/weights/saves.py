"""One small save of each kind. With a folder as its argument, it writes them all there."""

import sys
from pathlib import Path

import numpy as np

import graphc as gc

TABLE = np.array([[0.5, -2], [3, 1024]], gc.bfloat16)
WEIGHTS = {"embed": TABLE, "head": TABLE, "odd é": np.array([True, False, True]), "steps": np.array(7)}


def layer():
    gc.manual_seed(0)
    return gc.nn.Linear(2, 1)


def program():
    x = gc.input("x", ("n", 2))
    return gc.compile(
        {"y": x * gc.tensor([3.0, 5.0])}, "reference", disable=["drop_identity", "decide_where"]
    )


SAVES = {
    "weights": lambda path: gc.save_weights(WEIGHTS, path),
    "shards": lambda path: gc.save_weights(WEIGHTS, path, max_shard_size=11),
    "quantized": lambda path: gc.save_weights(gc.nn.quantize(layer(), 4).state_dict(), path),
    "checkpoint": lambda path: gc.save_checkpoint(path, model=layer(), best=1),
    "program": lambda path: program().save(path),
}
LOADS = dict.fromkeys(SAVES, gc.load_weights) | {
    "checkpoint": gc.load_checkpoint,
    "program": lambda path: gc.load(path, "reference"),
}


def assert_whole(kind, path):
    found = LOADS[kind](path)
    if kind == "checkpoint":
        assert found == {"best": 1}
    elif kind == "program":
        assert found(x=[[1, 2]])["y"].tolist() == [[3, 10]]
    elif kind == "quantized":
        assert sorted(found) == ["bias", "weight.codes4", "weight.scales"]
    else:
        assert found.keys() == WEIGHTS.keys()
        for name, array in WEIGHTS.items():
            np.testing.assert_array_equal(found[name], array, strict=True)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


if __name__ == "__main__":
    for kind, save in SAVES.items():
        save(Path(sys.argv[1], kind))
