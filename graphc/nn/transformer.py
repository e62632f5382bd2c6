"""The Transformer's layers and stacks, with PyTorch's arguments, weights and masks."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from graphc.errors import UsageError
from graphc.ir.dtypes import DTypeLike
from graphc.nn import initial
from graphc.nn.attention import MultiheadAttention, later_keys
from graphc.nn.basic import Dropout, Linear
from graphc.nn.containers import ModuleList
from graphc.nn.module import Module
from graphc.nn.normalization import LayerNorm
from graphc.symbolic import Size
from graphc.tensors import Tensor, maths
from graphc.tensors.activations import gelu, relu
from graphc.tensors.operands import Operand, as_size, as_tensor

Activation: TypeAlias = "Callable[[Tensor], Tensor]"
Mask: TypeAlias = "Operand | None"

_ACTIVATIONS: dict[str, Activation] = {"relu": relu, "gelu": gelu}


class _Layer(Module):
    """Self-attention, in a decoder attention to the memory, and a feed-forward net: each with a residual."""

    _has_memory = False

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Activation = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        def new_attention() -> MultiheadAttention:
            return MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype)

        def new_norm() -> LayerNorm:
            return LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype)

        if not callable(activation) and activation not in _ACTIVATIONS:
            raise UsageError(
                f"{type(self).__name__}: activation is 'relu', 'gelu' or a function, not {activation!r}"
            )
        self.self_attn = new_attention()
        if self._has_memory:
            self.multihead_attn = new_attention()
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype)
        self.norm_first = norm_first
        self.norm1, self.norm2 = new_norm(), new_norm()
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        if self._has_memory:
            self.norm3, self.dropout3 = new_norm(), Dropout(dropout)
        self.activation = activation if callable(activation) else _ACTIVATIONS[activation]

    def _residual(self, x: Tensor, block: Activation, norm: LayerNorm, dropout: Dropout) -> Tensor:
        if self.norm_first:
            return x + dropout.forward(block(norm(x)))
        return norm.forward(x + dropout(block(x)))

    def _self_attention(self, x: Operand, mask: Mask, padding: Mask, is_causal: bool) -> Tensor:
        def attend(x: Tensor) -> Any:
            return self.self_attn(x, x, x, padding, False, mask, is_causal=is_causal)[0]

        return self._residual(as_tensor(x, type(self).__name__), attend, self.norm1, self.dropout1)

    def _feed_forward(self, x: Tensor) -> Any:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


class TransformerEncoderLayer(_Layer):
    """Self-attention and a feed-forward net. The norms follow the residuals, or with `norm_first` lead."""

    def forward(
        self, src: Operand, src_mask: Mask = None, src_key_padding_mask: Mask = None, is_causal: bool = False
    ) -> Tensor:
        x = self._self_attention(src, src_mask, src_key_padding_mask, is_causal)
        return self._residual(x, self._feed_forward, self.norm2, self.dropout2)


class TransformerDecoderLayer(_Layer):
    """Self-attention, attention to the encoder's `memory`, and a feed-forward net."""

    _has_memory = True

    def forward(
        self,
        tgt: Operand,
        memory: Operand,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        keys = as_tensor(memory, "TransformerDecoderLayer")

        def attend(x: Tensor) -> Any:
            options = {"need_weights": False, "attn_mask": memory_mask, "is_causal": memory_is_causal}
            return self.multihead_attn(x, keys, keys, memory_key_padding_mask, **options)[0]

        x = self._self_attention(tgt, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        x = self._residual(x, attend, self.norm2, self.dropout2)
        return self._residual(x, self._feed_forward, self.norm3, self.dropout3)


class _Stack(Module):
    """Copies of one layer, which start from its values but share none, and then a norm."""

    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        self.num_layers = initial.count(num_layers, type(self).__name__, "num_layers")
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.norm = norm

    def _through(self, x: Any, *arguments: Any, **options: Any) -> Tensor:
        for layer in self.layers:
            x = layer(x, *arguments, **options)
        return as_tensor(x if self.norm is None else self.norm(x), type(self).__name__)


class TransformerEncoder(_Stack):
    """`num_layers` copies of an encoder layer. The last two arguments only tune PyTorch, and do nothing."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Operand,
        mask: Mask = None,
        src_key_padding_mask: Mask = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        return self._through(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )


class TransformerDecoder(_Stack):
    """`num_layers` copies of a decoder layer."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Operand,
        memory: Operand,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        return self._through(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )


class Transformer(Module):
    """An encoder over `src`, and a decoder over `tgt` that attends to it. The result is shaped as `tgt`."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Activation = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        def stack(kind: Callable[..., Module], layer: type[_Layer], count: int) -> Module:
            settings = dropout, activation, layer_norm_eps, batch_first, norm_first, bias
            norm = LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype)
            return kind(layer(d_model, nhead, dim_feedforward, *settings, dtype=dtype), count, norm)

        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        self.encoder = custom_encoder or stack(
            TransformerEncoder, TransformerEncoderLayer, num_encoder_layers
        )
        self.decoder = custom_decoder or stack(
            TransformerDecoder, TransformerDecoderLayer, num_decoder_layers
        )
        for weight in self.parameters():
            if weight.ndim > 1:
                weight.set(initial.xavier(tuple(map(int, weight.shape)), weight.dtype))

    def forward(
        self,
        src: Operand,
        tgt: Operand,
        src_mask: Mask = None,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Any:
        return self.decoder(
            tgt,
            self.encoder(
                src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
            ),
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(sz: Size | str, *, dtype: DTypeLike | None = None) -> Tensor:
        """A float mask that hides each token's later ones. `sz` may be a dim."""
        size = as_size(sz, "generate_square_subsequent_mask")
        return maths.where(later_keys(size, size), -math.inf, 0.0).astype(initial.weight_dtype(dtype))
