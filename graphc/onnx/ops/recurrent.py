"""RNN, GRU and LSTM, each direction as one scan."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from graphc.nn.recurrent import State, product, run_direction
from graphc.onnx.ops.activations import ACTIVATIONS
from graphc.onnx.registry import chosen, op
from graphc.tensors import Tensor, creation, maths, shapes
from graphc.tensors.operands import cast, widen

Activation = Callable[[Tensor], Tensor]
_Layer = Callable[..., tuple[Tensor, ...]]

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **ACTIVATIONS,
    "Tanh": maths.tanh,
    "Affine": lambda x, *, alpha, beta: x * alpha + beta,
    "ScaledTanh": lambda x, *, alpha, beta: maths.tanh(x * beta) * alpha,
}
# What each takes from the lists of alphas and betas, and has where those run out.
_PARAMETERS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    **{name: {"alpha": 1.0} for name in ("ThresholdedRelu", "Elu")},
    "LeakyRelu": {"alpha": 0.01},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
}


@dataclass(frozen=True)
class _Cell:
    """One direction's weights. Each step gets the input's share of the gates, and the state."""

    weight: Tensor
    bias: Tensor
    functions: Sequence[Activation]
    clip: float | None
    peepholes: Tensor | None
    is_variant: bool  # GRU's linear_before_reset, LSTM's input_forget
    operand: Activation  # what LSTM's state goes through before its product

    def activate(self, number: int, x: Tensor) -> Tensor:
        return self.functions[number](x if self.clip is None else x.clip(-self.clip, self.clip))

    def rnn(self, given: Tensor, hidden: Tensor) -> State:
        return [self.activate(0, given + product(hidden, self.weight) + self.bias)]

    def gru(self, given: Tensor, hidden: Tensor) -> State:
        cut = 2 * hidden.shape[1]
        gates = self.activate(0, given[:, :cut] + product(hidden, self.weight[:cut]) + self.bias[:cut])
        (update, reset), weight, bias = shapes.split(gates, 2, 1), self.weight[cut:], self.bias[cut:]
        if self.is_variant:
            recalled = reset * (product(hidden, weight) + bias)
        else:
            recalled = product(reset * hidden, weight) + bias
        return [(1 - update) * self.activate(1, given[:, cut:] + recalled) + update * hidden]

    def lstm(self, given: Tensor, hidden: Tensor, cell: Tensor) -> State:
        gates = shapes.split(given + product(self.operand(hidden), self.weight) + self.bias, 4, 1)

        def gate(at: int, seen: Tensor) -> Tensor:
            peephole = None if self.peepholes is None else shapes.split(self.peepholes, 3)[at]
            return self.activate(0, gates[at] if peephole is None else gates[at] + peephole * seen)

        forget = 1 - gate(0, cell) if self.is_variant else gate(2, cell)
        cell = forget * cell + gate(0, cell) * self.activate(1, gates[3])
        return [gate(1, cell) * self.functions[2](cell), cell]


def _activations(names: Sequence[str], **lists: Sequence[float] | None) -> Iterator[Activation]:
    remaining = {key: iter(values or ()) for key, values in lists.items()}
    spellings = {name.lower(): name for name in _PARAMETERS}
    for name in (spellings.get(name.lower(), name) for name in names):
        defaults = chosen("activation", name, _PARAMETERS)
        yield partial(
            _FUNCTIONS[name], **{key: next(remaining[key], value) for key, value in defaults.items()}
        )


def _scanned(
    step: Callable[..., State], given: Tensor, state: State, lengths: Tensor | None, backwards: bool
) -> State:
    outputs, *state = run_direction(step, given, state, lengths, backwards)
    if lengths is not None:  # an empty sequence ends in zeros, not in its first state
        state = [maths.where((lengths > 0)[:, None], part, 0) for part in state]
    return [outputs, *state]


def _layer(step: Callable[..., State], defaults: list[str], operand: Activation = lambda x: x) -> _Layer:
    def recur(
        x: Tensor,
        input_weight: Tensor,
        weight: Tensor,
        biases: Tensor | None = None,
        lengths: Tensor | None = None,
        hidden: Tensor | None = None,
        cell: Tensor | None = None,
        peepholes: Tensor | None = None,
        *,
        direction: str,
        hidden_size: int | None,
        activations: list[str] | None,
        activation_alpha: list[float] | None,
        activation_beta: list[float] | None,
        clip: float | None,
        layout: int = 0,
        linear_before_reset: int = 0,
        input_forget: int = 0,
    ) -> tuple[Tensor, ...]:
        ways = chosen(
            "direction", direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
        )
        functions = list(
            _activations(activations or defaults * 2, alpha=activation_alpha, beta=activation_beta)
        )
        x = x.swapaxes(0, layout)
        blank = creation.zeros((len(ways), x.shape[1], weight.shape[2]), x.dtype)
        first = [blank if part is None else part.swapaxes(0, layout) for part in (hidden, cell)]
        biases = creation.zeros((len(ways), 2 * weight.shape[1]), x.dtype) if biases is None else biases
        results = []
        for way, backwards in enumerate(ways):
            input_bias, bias = shapes.split(biases[way], 2)
            own = _Cell(
                weight[way],
                bias,
                functions[way * len(defaults) :],
                clip,
                None if peepholes is None else peepholes[way],
                bool(linear_before_reset or input_forget),
                operand,
            )
            state = [widen(part[way]) for part in first[: 1 + (step is _Cell.lstm)]]
            given = product(operand(x), input_weight[way]) + input_bias
            results.append(_scanned(partial(step, own), given, state, lengths, backwards))
        outputs, *last = (cast(shapes.stack(parts, -3), x.dtype) for parts in zip(*results))
        return tuple(part.moveaxis(-2, 0) if layout else part for part in (outputs, *last))

    return recur


def lstm_of(operand: Activation) -> _Layer:
    """`operand` comes before each product, and may round its input or its state."""
    return _layer(_Cell.lstm, ["Sigmoid", "Tanh", "Tanh"], operand)


op("RNN")(_layer(_Cell.rnn, ["Tanh"]))
op("GRU")(_layer(_Cell.gru, ["Sigmoid", "Tanh"]))
op("LSTM")(lstm_of(lambda x: x))
