"""Build a graph, compile it once, run it at several sizes, and look at what it became."""

import numpy as np

import graphc as gc

model = gc.nn.Sequential(gc.nn.Linear(64, 256), gc.nn.GELU(), gc.nn.Linear(256, 10))
x = gc.input("x", ("batch", 64))  # a named dim takes any size
probabilities = gc.softmax(model(x))  # a formula: nothing has been computed

program = gc.compile(probabilities)
for batch in (1, 7, 1000):
    data = np.random.default_rng(0).normal(size=(batch, 64))
    print(program(x=data).shape, f"in {program.peak_memory(batch=batch):,} bytes")

print(program.explain())
print(gc.compare(probabilities, {"x": data}))
