"""A small training job for test_data_parallel.py: job.py FOLDER [how rank 1 misbehaves]."""

import sys

import numpy as np

import graphc as gc
from graphc import nn
from graphc.training import distributed

folder, trouble = sys.argv[1], sys.argv[2:]
world = gc.distributed.init()
is_troubled = bool(trouble) and world.rank == 1
distributed._BUCKET_BYTES = 200  # so that this model needs several

gc.manual_seed(world.rank)
model = nn.Sequential(
    nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 4 if is_troubled and "model" in trouble else 3)
)
world.broadcast(model)
if is_troubled and "raise" in trouble:
    raise RuntimeError("the disk is on fire")
if is_troubled and "exit" in trouble:
    sys.exit("no data here")

x, labels = gc.input("x", ("batch", 5)), gc.input("labels", ("batch",), "int64")
optimizer = gc.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
loss = nn.cross_entropy(model(x), labels)
step = distributed.DataParallel(loss, optimizer, weight=(labels != -100).sum(), max_norm=0.5)

rng = np.random.default_rng(0)
data = {"x": rng.standard_normal((15, 5)), "labels": rng.choice([0, 1, 2, -100], 15)}
losses = []
for rows in (slice(0, 7), slice(7, 15), slice(0, 1), slice(0, 15)):  # one of these leaves rank 1 nothing
    losses.append(step(world.shard({name: array[rows] for name, array in data.items()})))
    try:
        step(world.shard({"x": np.ones((2, 5)), "labels": [0, 3]}))
    except gc.IndexRangeError as error:
        refusal = str(error)

noise = gc.Parameter(np.zeros(64, "float32"))
dropped = nn.Dropout(0.5)(noise).sum()
distributed.DataParallel(dropped, gc.optim.SGD([noise], lr=1), weight=1)()
facts = {"losses": losses, "refusal": refusal, "threads": world.threads, "noise": noise.numpy()}
gc.save_checkpoint(f"{folder}/{world.rank} of {world.size}", model=model, optimizer=optimizer, **facts)
