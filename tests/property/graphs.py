"""A whole random graph, and checking a device's results for it."""

import itertools
from unittest.mock import patch

import numpy as np

import graphc as gc
from graphc.backends import checked
from tests.property import control_steps, folding_steps, moving_steps, pointwise_steps
from tests.property.bounded import mismatch
from tests.property.builder import MOST_IN_A_LAYER, Builder, Unfit, need
from tests.property.gradients import gradient
from tests.property.layers import LAYERS

STEPS = pointwise_steps.STEPS | moving_steps.STEPS | folding_steps.STEPS | {gradient: 3}


class RandomGraph(Builder):
    """The graph of one seed. It has `outputs`, and `updates` from leaves to their new values.

    Every fourth seed may have loops, branches and sizes from data.
    """

    def __init__(self, seed, has_tensor_cores=False, dtype=None):
        super().__init__(seed)
        self.steps = STEPS | control_steps.STEPS if seed % 4 == 3 else STEPS
        self.usual_dtype, self.slopes_checked = self.usual_dtype if dtype is None else np.dtype(dtype), 0
        self.has_tensor_cores = has_tensor_cores
        self.number, self.steps_taken, self.updates = seed, [], {}
        with np.errstate(all="ignore"):
            if self.chance(0.2) or seed < len(LAYERS):
                (layer,), self.most_elements = self.choices(list(LAYERS), LAYERS.values()), MOST_IN_A_LAYER
                layer = list(LAYERS)[seed] if seed < len(LAYERS) else layer  # the quick graphs have each
                if any(self._attempt(layer, self) for _ in range(20)):
                    self.steps_taken.append(layer)
            while not self.values:
                shape = [self.any_size() for _ in range(self.choice([1, 2, 2, 2, 3, 3, 3, 4]))]
                self._attempt(self.leaf, shape, self.usual_dtype)
            length = self.randint(1, 3) if self.steps_taken else self.randint(2, 10)
            while len(self.steps_taken) < length:
                step = self._any_step()
                if self._attempt(
                    step, self, self.values[-1] if self.chance(0.7) else self.choice(self.values)
                ):
                    self.steps_taken.append(step)
            if self.chance(0.3) and self._attempt(gradient, self, self.values[-1]):
                self.steps_taken.append(gradient)
            if self.steps is not STEPS:  # whose last value seldom has a gradient through them
                self._attempt(gradient, self, self.choice(control_steps.results_in(self) or self.values))
            for _ in range(self.choice([0, 0, 1, 3])):
                self._attempt(self._add_update)
        read = {operand for value in self.values for operand in value.operands} | set(self.updates.values())
        kept = self.choice([0.05, 0.05, 0.4])  # a value that is also an output is fused in other ways
        self.outputs = [value for value in self.values if value not in read or self.chance(kept)]

    def _any_step(self):
        return self.choices(list(self.steps), self.steps.values())[0]

    def take_step(self, x):
        """For a body. A gradient there has no expected value, since the interpreter starts from leaves."""
        step = self._any_step()
        return None if step is gradient else self._attempt(step, self, x)

    def _attempt(self, function, *arguments):
        before, updates = len(self.values), dict(self.updates)
        try:
            return function(*arguments)
        except Unfit:
            self.values[before:], self.updates = [], updates
            return None

    def _add_update(self):
        leaf = self.choice([value for value in self.values if not value.operands])
        new = self.operand(leaf.shape, leaf.dtype) if self.chance(0.3) else leaf
        steps = [pointwise_steps.arithmetic, moving_steps.write, moving_steps.flip, moving_steps.transpose]
        for step in self.choices(steps, [3, 3, 1, 1], k=self.randint(1, 2)):
            new = step(self, new)
        need(new.dtype == leaf.dtype)
        need(all(old.value.shape == run.value.shape for old, run in zip(leaf.runs, new.runs)))
        self.updates[leaf] = new

    def fault(self, outputs, updates, device, optimize):
        """The first wrong result of one program, at each size, run checked and then as usual; or None."""
        changes = {leaf.tensor: new.tensor for leaf, new in updates.items()}
        tensors, threads = [value.tensor for value in outputs], 1 + self.number % 3
        program = gc.compile(tensors, device, optimize, updates=changes, threads=threads)
        modes = [False] if device == "reference" else [True, False]
        for (run, sizes), is_checked in itertools.product(enumerate(self.sizes), modes):
            for leaf in self.updates:
                leaf.tensor.set(leaf.runs[run].value)
            passed = [value for value in self.values if value.name in program.inputs and value not in updates]
            inputs = {value.name: value.runs[run].value for value in passed}
            with patch.object(checked, "enabled", is_checked):
                results = program(inputs | {name: sizes[name] for name in program.dims})
            results += [leaf.tensor.numpy() for leaf in updates]
            for value, result in zip([*outputs, *updates.values()], results, strict=True):
                if problem := mismatch(value.runs[run], result):
                    return f"{value} at {sizes}: {problem}"
        return None

    def check(self, device, optimize):
        try:
            if problem := self.fault(self.outputs, self.updates, device, optimize):
                alone = (self.fault([value], {}, device, optimize) for value in self.values)
                raise AssertionError(
                    f"{problem}\nfirst to fail as the only output: {next(filter(None, alone), None)}"
                )
        except Exception as error:
            outputs = ", ".join(map(str, self.outputs))
            updates = ", ".join(f"{leaf}: {new}" for leaf, new in self.updates.items())
            error.add_note(
                f"seed {self.number}; python -m tests.property 1 --first {self.number}\n"
                f"{self.recipe()}\n"
                f"gc.compile([{outputs}], {device!r}, {optimize}, updates={{{updates}}})\nsizes: {self.sizes}"
            )
            raise
