"""Loops on the CPU beside their peers: an LSTM, conjugate gradients, and a Mamba-style scan."""

from __future__ import annotations

import argparse
import io
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import numpy as np
from harness import Contender

import graphc as gc

_LEARNING_RATE = 0.1
_RESIDUAL = 1e-5  # of the right-hand side's norm
_STATES = 16  # for each channel of the selective scan


def _compiled(outputs: Any, options: argparse.Namespace, **more: Any) -> gc.Program:
    return gc.compile(outputs, options.device, threads=options.threads, **more)


def _first_call(name: str, build: Callable[[], gc.Program], **inputs: Any) -> gc.Program:
    begin = time.perf_counter()
    program = build()
    program(inputs)
    print(f"{name}: built, compiled and called once in {time.perf_counter() - begin:.2f} s")
    return program


def _onnxruntime(model: Any, x: Any, threads: int) -> Contender:
    import onnxruntime
    import torch

    file, settings = io.BytesIO(), onnxruntime.SessionOptions()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), file, input_names=["x"], output_names=["y"], dynamo=False)
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file.getvalue(), settings, providers=["CPUExecutionProvider"])
    return Contender(partial(session.run, ["y"], {"x": x.numpy()}), lambda results: results[0])


def lstm(options: argparse.Namespace) -> None:
    import torch

    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    width = options.width
    ours, theirs = gc.nn.LSTM(width, width, 2), torch.nn.LSTM(width, width, 2)
    start = {name: value.clone() for name, value in theirs.state_dict().items()}
    optimizer = torch.optim.SGD(theirs.parameters(), _LEARNING_RATE)

    def reset() -> None:
        ours.load_state_dict(start)
        theirs.load_state_dict(start)

    def our_forward() -> gc.Program:
        return _compiled(ours(gc.input("x", ("steps", "batch", width)))[0], options)

    def our_step() -> gc.Program:
        x = gc.input("x", ("steps", "batch", width))
        loss = gc.nn.mse_loss(ours(x)[0], x)
        return _compiled(loss, options, updates=gc.optim.SGD(ours.parameters(), _LEARNING_RATE).updates(loss))

    def their_forward(x: Any) -> Any:
        with torch.inference_mode():
            return theirs(x)[0]

    def their_step(x: Any) -> None:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(theirs(x)[0], x).backward()
        optimizer.step()

    def moved(model: Any, _: object) -> Any:
        """Only the change shows an error in the gradient."""
        return np.concatenate([(x.numpy() - start[n].numpy()).ravel() for n, x in model.state_dict().items()])

    board = harness.Scoreboard(f"A 2-layer LSTM, width {width}, {options.steps} steps", "steps/ms")
    batches = [torch.randn(options.steps, batch, width) for batch in options.batches]
    forward = _first_call("LSTM, forward", our_forward, x=batches[0].numpy())
    step = _first_call("LSTM, training step", our_step, x=batches[0].numpy())
    for x in batches:
        reset()
        forwards = {
            "graphc": Contender(partial(forward, x=x.numpy())),
            "PyTorch": Contender(partial(their_forward, x)),
            "ONNX Runtime": _onnxruntime(theirs, x, options.threads),
        }
        steps = {
            "graphc": Contender(partial(step, x=x.numpy()), partial(moved, ours)),
            "PyTorch": Contender(partial(their_step, x), partial(moved, theirs)),
        }
        for name, contenders, tolerance in (("forward", forwards, 1e-9), ("training step", steps, 1e-5)):
            case = f"{name}, batch {x.shape[1]}"
            board.add(case, harness.race(case, contenders, options, tolerance), options.steps / 1e3)
    board.show()


def _python_while(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], value: Any) -> Any:
    while cond_fun(value):
        value = body_fun(value)
    return value


def _solved(while_loop: Callable[..., Any], matrix: Any, b: Any) -> tuple[Any, Any]:
    """`x` with `matrix @ x = b`, and the number of rounds."""

    def improved(state: Any) -> Any:
        x, residual, direction, square, rounds = state
        image = matrix @ direction
        length = square / (direction @ image)
        x, residual = x + length * direction, residual - length * image
        new_square = residual @ residual
        return x, residual, residual + new_square / square * direction, new_square, rounds + 1

    square = b @ b
    goal = square * _RESIDUAL**2
    x, *_, rounds = while_loop(lambda state: state[3] > goal, improved, (b * 0, b, b, square, 0))
    return x, rounds


def conjugate_gradients(options: argparse.Namespace) -> None:
    size, generator = options.width, np.random.default_rng(0)
    basis = np.linalg.qr(generator.standard_normal((size, size)))[0]
    matrix = (basis * np.geomspace(1, 300, size) @ basis.T).astype(np.float32)
    b = generator.standard_normal(size, np.float32)
    solution = _solved(gc.while_loop, gc.input("matrix", (size, size)), gc.input("b", (size,)))
    program = _first_call("Conjugate gradients", partial(_compiled, solution, options), matrix=matrix, b=b)
    contenders = {
        "graphc": Contender(partial(program, matrix=matrix, b=b), lambda result: result[0]),
        "NumPy": Contender(partial(_solved, _python_while, matrix, b), lambda result: result[0]),
    }
    rounds = int(program(matrix=matrix, b=b)[1])
    board = harness.Scoreboard(f"Conjugate gradients, n = {size}, {rounds} rounds", "rounds/ms")
    board.add("", harness.race("Conjugate gradients", contenders, options, 1e-7), rounds / 1e3)
    board.show()

    # A round that only counts is all overhead, so its time bounds what a round adds to its kernels.
    goal, many = gc.input("goal", (), "int64"), 100 * options.steps
    counter = _compiled(gc.while_loop(lambda count: count < goal, lambda count: count + 1, 0), options)
    harness.check({"the goal": many, "the count": counter(goal=many)}, 0)
    short, long = (harness.turn(partial(counter, goal=count), 0) for count in (0, many))
    print(f"a round that only counts: {(long - short) / many * 1e6:.3f} µs")


def _selective_loss(exp: Any, scan: Any, decay: Any, first: Any, *rows: Any) -> Any:
    def step(state: Any, row: Any) -> Any:
        x, delta, write, read = row
        state = exp(delta[:, None] * decay) * state + (delta * x)[:, None] * write
        return state, (state * read).sum(-1)

    y = scan(step, first, rows)[1]
    return (y * y).sum()


def selective_scan(options: argparse.Namespace) -> None:
    os.environ["NPROC"] = str(options.threads)  # XLA sizes its thread pool by it
    import jax

    jax.config.update("jax_platforms", "cpu")  # type: ignore[no-untyped-call]
    steps, width = options.scan_steps, options.width
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    weights = {"decay": -np.exp(normal((width, _STATES))), "first": normal((width, _STATES))}
    rows = {"x": normal((steps, width)), "delta": np.abs(normal((steps, width))) / 10}
    rows |= {"write": normal((steps, _STATES)), "read": normal((steps, _STATES))}
    inputs = [gc.input(name, value.shape) for name, value in weights.items()]
    inputs += [gc.input(name, ("steps", value.shape[1])) for name, value in rows.items()]
    values = weights | rows

    def build() -> gc.Program:
        return _compiled(gc.grad(_selective_loss(gc.exp, gc.scan, *inputs), inputs), options)

    def joined(gradients: Any) -> Any:
        return np.concatenate([np.ravel(gradient) for gradient in gradients])

    program = _first_call("Selective scan", build, **values)
    theirs = jax.jit(jax.grad(partial(_selective_loss, jax.numpy.exp, jax.lax.scan), range(len(values))))
    placed = [jax.numpy.asarray(value) for value in values.values()]
    contenders = {
        "graphc": Contender(partial(program, values), joined),
        "JAX": Contender(lambda: jax.block_until_ready(theirs(*placed)), joined),  # type: ignore[no-untyped-call]
    }
    board = harness.Scoreboard(f"A selective scan's gradient, {steps} steps of {width}x{_STATES}", "steps/ms")
    board.add("", harness.race("Selective scan", contenders, options, 1e-8), steps / 1e3)
    board.show()


_CASES = {"lstm": lstm, "cg": conjugate_gradients, "mamba": selective_scan}


def bench(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as os.environ["GRAPHC_CACHE_DIR"]:  # so that every compile is cold
        for name in options.cases:
            _CASES[name](options)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    harness.add_counts(parser, warmups=2, runs=5)
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=list(_CASES), help=" ")
    parser.add_argument("--width", type=harness.positive, default=256, help="features, unknowns or channels")
    parser.add_argument("--steps", type=harness.positive, default=200, help="of the LSTM")
    parser.add_argument("--batches", nargs="+", type=harness.positive, default=[1, 32], help="of the LSTM")
    parser.add_argument("--scan-steps", type=harness.positive, default=2048, help="of the Mamba-style scan")
    harness.start(bench, parser)
