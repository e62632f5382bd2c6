"""Recurrent layers and their cells, with PyTorch's weights. Each direction of a layer is one `scan`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

from graphc.control.loops import scan
from graphc.errors import DTypeError, ShapeError, UsageError
from graphc.ir import dtypes
from graphc.ir.dtypes import DTypeLike
from graphc.nn import initial
from graphc.nn.basic import dropout, linear, probability
from graphc.nn.module import Module
from graphc.symbolic import Shape, Size
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.activations import relu
from graphc.tensors.creation import iota, zeros
from graphc.tensors.indexing import checked
from graphc.tensors.operands import Operand, as_tensor, cast, fit, widen

State = list[Tensor]  # the hidden state first

_NONLINEARITIES: dict[str, Callable[[Tensor], Tensor]] = {"tanh": maths.tanh, "relu": relu}


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`. Products keep their weights' dtype, but gates and states are float32 or wider."""
    return widen(linear(cast(x, weight.dtype), weight, None))


def _live(steps: Size, lengths: Tensor) -> Tensor:
    """`[steps, batch, 1]`, False in the padding."""
    return (iota(steps)[:, None] < lengths)[..., None]


def run_direction(
    step: Callable[..., State], given: Tensor, state: State, lengths: Tensor | None, reverse: bool
) -> State:
    """Run `state = step(row, *state)` along `given`. It gives every step's `state[0]`, then the last state.

    `given` is `[steps, batch, ...]`, and each part of the state `[batch, features]`. At and after its length
    a sequence keeps its state and gives zeros, so with `reverse` it starts at its own end.
    """
    live = None if lengths is None else _live(given.shape[0], lengths)

    def advance(before: State, rows: tuple[Tensor, Tensor | None]) -> tuple[State, Tensor]:
        row, is_live = rows
        after = step(row, *before)
        if is_live is not None:
            after = [maths.where(is_live, new, old) for new, old in zip(after, before)]
        return after, after[0]

    last, outputs = scan(advance, list(state), (given, live), reverse=reverse)
    return [outputs if live is None else maths.where(live, outputs, 0), *last]


class _Weights(NamedTuple):
    """Those of one direction of one layer, in the order of PyTorch's state dict."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    weight_hr: Tensor | None


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


class Recurrent(Module):
    """What the layers and the cells share. A subclass has so many gates, and a `_step`."""

    _gates: ClassVar[int]
    _state_names: ClassVar[tuple[str, ...]] = ("hx",)
    proj_size = 0

    def _step(self, weights: _Weights, given: Tensor, *state: Tensor) -> State:
        raise NotImplementedError

    def _given(self, weights: _Weights, x: Tensor) -> Tensor:
        """The share of the gates that needs no state. Both biases are in it, which spares the loop one."""
        return _biased(_biased(product(x, weights.weight_ih), weights.bias_ih), weights.bias_hh)

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _set_sizes(self, input_size: int, hidden_size: int, bias: bool) -> None:
        self.input_size = initial.count(input_size, self._name, "input_size")
        self.hidden_size = initial.count(hidden_size, self._name, "hidden_size", lowest=1)
        self.bias = bool(bias)

    def _add_weights(self, suffix: str, features: int, dtype: DTypeLike | None) -> None:
        rows = self._gates * self.hidden_size
        sizes: dict[str, tuple[int, ...]] = {
            "weight_ih": (rows, features),
            "weight_hh": (rows, self.proj_size or self.hidden_size),
        }
        if self.bias:
            sizes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if self.proj_size:
            sizes["weight_hr"] = (self.proj_size, self.hidden_size)
        for name, shape in sizes.items():
            setattr(self, name + suffix, initial.by_fan_in(shape, self.hidden_size, dtype))

    def _weights(self, suffix: str) -> _Weights:
        return _Weights._make(getattr(self, name + suffix, None) for name in _Weights._fields)

    def _input(self, value: Operand, *axes: str, weight: Tensor) -> Tensor:
        """`axes` are those before the features, of which "batch" may be missing."""
        x = as_tensor(value, self._name, weight.dtype)
        if not dtypes.is_float(x.dtype):
            raise DTypeError(f"{self._name}: the input must be floats, not {x.dtype}; embed ids first")
        complaint = f"{self._name}: the input must be ({', '.join(axes)}, {self.input_size}), "
        complaint += f"or that without the batch, not {x.shape}"
        if x.ndim not in (len(axes), len(axes) + 1):
            raise ShapeError(complaint)
        return cast(fit(x, (*x.shape[:-1], self.input_size), complaint), weight.dtype)

    def _first_state(self, hx: Any, leading: Shape, x: Tensor) -> State:
        """`leading` is the shape of each part, less its features."""
        names, widths = self._state_names, (self.proj_size or self.hidden_size, self.hidden_size)
        if hx is None:
            return [widen(zeros((*leading, width), x.dtype)) for width in widths[: len(names)]]
        if len(names) == 2 and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise UsageError(f"{self._name}: hx must be a pair (h_0, c_0), not {hx!r:.60}")
        state = []
        for name, value, width in zip(names, hx if len(names) == 2 else [hx], widths):
            part, shape = as_tensor(value, self._name, x.dtype), (*leading, width)
            part = fit(part, shape, f"{self._name}: {name} must be {shape}, not {part.shape}")
            state.append(cast(part, dtypes.working(x.dtype)))
        return state


def _returned(state: Sequence[Tensor], x: Tensor) -> Any:
    parts = tuple(cast(part, x.dtype) for part in state)
    return parts if len(parts) > 1 else parts[0]


class _Elman(Recurrent):
    _gates = 1

    def _set_nonlinearity(self, nonlinearity: str) -> None:
        if nonlinearity not in _NONLINEARITIES:
            raise UsageError(f"{self._name}: nonlinearity is 'tanh' or 'relu', not {nonlinearity!r}")
        self.nonlinearity = nonlinearity

    def _step(self, weights: _Weights, given: Tensor, *state: Tensor) -> State:
        return [_NONLINEARITIES[self.nonlinearity](given + product(state[0], weights.weight_hh))]


class _Gated(Recurrent):
    _gates = 3

    def _given(self, weights: _Weights, x: Tensor) -> Tensor:
        """Without the state's bias, which the reset gate scales."""
        return _biased(product(x, weights.weight_ih), weights.bias_ih)

    def _step(self, weights: _Weights, given: Tensor, *state: Tensor) -> State:
        (hidden,) = state
        recalled = _biased(product(hidden, weights.weight_hh), weights.bias_hh)
        new, old = shapes.split(given, 3, -1), shapes.split(recalled, 3, -1)
        reset, update = maths.sigmoid(new[0] + old[0]), maths.sigmoid(new[1] + old[1])
        candidate = maths.tanh(new[2] + reset * old[2])
        return [candidate + update * (hidden - candidate)]


class _LongShortTerm(Recurrent):
    _gates = 4
    _state_names = ("h_0", "c_0")

    def _step(self, weights: _Weights, given: Tensor, *state: Tensor) -> State:
        hidden, cell = state
        admit, forget, candidate, emit = shapes.split(given + product(hidden, weights.weight_hh), 4, -1)
        cell = maths.sigmoid(forget) * cell + maths.sigmoid(admit) * maths.tanh(candidate)
        hidden = maths.sigmoid(emit) * maths.tanh(cell)
        return [hidden if weights.weight_hr is None else product(hidden, weights.weight_hr), cell]


class _Cell(Recurrent):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, *, dtype: DTypeLike | None = None
    ) -> None:
        self._set_sizes(input_size, hidden_size, bias)
        self._add_weights("", self.input_size, dtype)

    def forward(self, input: Operand, hx: Any = None) -> Any:
        weights = self._weights("")
        x = self._input(input, "batch", weight=weights.weight_ih)
        state = self._first_state(hx, x.shape[:-1], x)
        return _returned(self._step(weights, self._given(weights, x), *state), x)


class _Layers(Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._set_sizes(input_size, hidden_size, bias)
        self.num_layers = initial.count(num_layers, self._name, "num_layers", lowest=1)
        self.batch_first, self.bidirectional = bool(batch_first), bool(bidirectional)
        self.dropout = probability(dropout, self._name)
        between = len(self._directions) * (self.proj_size or self.hidden_size)
        for layer in range(self.num_layers):
            for direction in self._directions:
                self._add_weights(f"_l{layer}{direction}", between if layer else self.input_size, dtype)

    @property
    def _directions(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    def _lengths(self, value: Operand, steps: Size, batch: Shape) -> Tensor:
        lengths = as_tensor(value, self._name)
        if not dtypes.is_integer(lengths.dtype):
            raise DTypeError(f"{self._name}: lengths must be integers, not {lengths.dtype}")
        complaint = f"{self._name}: lengths must be {batch}, one for each sequence, not {lengths.shape}"
        caller = f"{self._name}: lengths go from 0 to the number of steps"
        return checked(fit(lengths, batch, complaint), steps + 1, caller, wrap=False).reshape(batch or (1,))

    def forward(self, input: Operand, hx: Any = None, *, lengths: Operand | None = None) -> Any:
        axes = ("batch", "steps") if self.batch_first else ("steps", "batch")
        x = self._input(input, *axes, weight=self._weights("_l0").weight_ih)
        is_batched = x.ndim == 3
        x = x.swapaxes(0, 1) if is_batched and self.batch_first else x
        steps, batch = x.shape[0], x.shape[1:-1]
        first = self._first_state(hx, (self.num_layers * len(self._directions), *batch), x)
        if not is_batched:
            x, first = x[:, None], [part[:, None] for part in first]
        counts = None if lengths is None else self._lengths(lengths, steps, batch)
        if counts is not None:  # or a NaN in the padding would reach the gradients
            x = maths.where(_live(steps, counts), x, 0)
        output, last = self._run(x, first, counts)
        if not is_batched:
            output, last = output[:, 0], [part[:, 0] for part in last]
        return output.swapaxes(0, 1) if is_batched and self.batch_first else output, _returned(last, x)

    def _run(self, x: Tensor, first: State, lengths: Tensor | None) -> tuple[Tensor, State]:
        lasts: list[State] = []
        for layer in range(self.num_layers):
            if layer and self.training and self.dropout:
                x = dropout(x, self.dropout)
            outputs = []
            for direction in self._directions:
                weights, state = self._weights(f"_l{layer}{direction}"), [part[len(lasts)] for part in first]
                step = partial(self._step, weights)
                output, *last = run_direction(step, self._given(weights, x), state, lengths, bool(direction))
                outputs.append(output)
                lasts.append(last)
            x = cast(shapes.concat(outputs, -1), x.dtype)
        return x, [shapes.stack(parts) for parts in zip(*lasts)]


class RNNCell(_Elman, _Cell):
    """One step of `RNN`: from `[batch, input_size]` and `h`, or None for zeros, to the next `h`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._set_nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, bias, dtype=dtype)


class GRUCell(_Gated, _Cell):
    """One step of `GRU`: from `[batch, input_size]` and `h`, or None for zeros, to the next `h`."""


class LSTMCell(_LongShortTerm, _Cell):
    """One step of `LSTM`: from `[batch, input_size]` and `(h, c)`, or None for zeros, to the next pair."""


class RNN(_Elman, _Layers):
    """Layers of `h = nonlinearity(W_ih x + b_ih + W_hh h + b_hh)`. A call gives `output, h_n`.

    The input is `[steps, batch, input_size]`, with `batch_first` `[batch, steps, input_size]`, or without a
    batch. `hx` and `h_n` are `[layers * directions, batch, hidden_size]`. With `lengths`, each sequence of a
    padded batch runs as if alone, and its output is zeros after its end.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._set_nonlinearity(nonlinearity)
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, dtype=dtype
        )


class GRU(_Gated, _Layers):
    """Layers of `h = (1 - z) * n + z * h`, with `n = tanh(W_in x + b_in + r * (W_hn h + b_hn))`.

    The weights' rows are those of the gates `r` and `z`, and then of `n`. It is called as `RNN` is.
    """


class LSTM(_LongShortTerm, _Layers):
    """Layers of `c = f * c + i * g` and `h = o * tanh(c)`, with the weights' rows in the order i, f, g, o.

    It is called as `RNN` is, but its state is a pair: it gives `output, (h_n, c_n)`. With `proj_size`, `h` is
    projected to so many features.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.proj_size = initial.count(proj_size, "LSTM", "proj_size")
        if self.proj_size >= initial.count(hidden_size, "LSTM", "hidden_size", lowest=1):
            raise ShapeError(f"LSTM: proj_size {proj_size} must be less than hidden_size {hidden_size}")
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, dtype=dtype
        )
