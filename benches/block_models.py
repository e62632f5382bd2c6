"""A few layers of each of many well-known kinds of model, in PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn import BatchNorm1d, BatchNorm2d, Linear, ReLU, Sequential, SiLU


class Block(NamedTuple):
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    dynamic: tuple[int, ...]  # axes


BLOCKS: dict[str, Block] = {}


class Wired(nn.Module):
    def __init__(self, wiring: Callable[..., Any], *parts: nn.Module) -> None:
        """`wiring` takes the input and the parts."""
        super().__init__()
        self.wiring, self.parts = wiring, nn.ModuleList(parts)

    def forward(self, x: Any) -> Any:
        return self.wiring(x, *self.parts)


def block(*shape: int, dynamic: tuple[int, ...] = ()) -> Callable[[Callable[[], nn.Module]], object]:
    """By default, all axes but the channels are dynamic."""
    dynamic = dynamic or (0, *range(2, len(shape)))
    return lambda make: BLOCKS.setdefault(make.__name__.replace("_", "-"), Block(make, shape, dynamic))


def conv(channels: int, filters: int, taps: int = 3, **options: Any) -> nn.Module:
    return nn.Conv2d(channels, filters, taps, padding=taps // 2, **options)


def conv_bn(channels: int, filters: int, taps: int, after: Callable[[], nn.Module], **options: Any) -> Any:
    return Sequential(conv(channels, filters, taps, bias=False, **options), BatchNorm2d(filters), after())


def mlp(width: int, hidden: int) -> nn.Module:
    return Sequential(Linear(width, hidden), nn.GELU(), Linear(hidden, width))


def residual(*layers: nn.Module) -> nn.Module:
    return Wired(lambda x, body: x + body(x), Sequential(*layers))


def with_axis_last(axis: int, *layers: nn.Module) -> nn.Module:
    return Wired(
        lambda x, body: body(x.movedim(axis, x.ndim - 1)).movedim(x.ndim - 1, axis), Sequential(*layers)
    )


def beside_its_input(*layers: nn.Module) -> nn.Module:
    return Wired(lambda x, body: torch.cat([x, body(x)], 1), Sequential(*layers))


def _unet(up: nn.Module, joined: int) -> nn.Module:
    lower = beside_its_input(nn.MaxPool2d(2), conv(32, 64), ReLU(), up)
    return Sequential(conv(3, 32), ReLU(), lower, conv(joined, 32), ReLU(), conv(32, 2, 1))


@block(1, 3, 128, 128)
def unet() -> nn.Module:
    return _unet(nn.ConvTranspose2d(64, 32, 2, 2), 64)


@block(1, 3, 128, 128)
def unet_bilinear() -> nn.Module:
    return _unet(nn.Upsample(scale_factor=2, mode="bilinear"), 96)


@block(1, 4, 32, 32, 32)
def unet_3d() -> nn.Module:
    def level(layer: nn.Module, channels: int) -> nn.Module:
        return Sequential(layer, nn.InstanceNorm3d(channels, affine=True), nn.LeakyReLU())

    down = level(nn.Conv3d(4, 16, 3, 1, 1), 16), level(nn.Conv3d(16, 32, 3, 2, 1), 32)
    return Sequential(*down, level(nn.ConvTranspose3d(32, 16, 2, 2), 16), nn.Conv3d(16, 3, 1), nn.Softmax(1))


@block(1, 64, 32, 32)
def segmentation_head() -> nn.Module:
    enlarge = nn.Upsample(scale_factor=8, mode="bilinear")
    return Sequential(conv(64, 64), ReLU(), conv(64, 21, 1), enlarge, nn.Softmax(1))


@block(1, 64, 51, 77)
def feature_pyramid() -> nn.Module:
    def wiring(x: Any, lateral: Any, upper: Any, head: Any) -> Any:
        merged = lateral(x) + F.interpolate(upper(F.avg_pool2d(x, 2)), size=x.shape[2:])
        return head(merged).permute(0, 2, 3, 1).reshape(1, -1, 4).sigmoid()

    return Wired(wiring, conv(64, 96, 1), conv(64, 96, 1), conv(96, 36))


@block(1, 64, 56, 56)
def group_norm_resnet() -> nn.Module:
    steps = [(64, 64, 1), (64, 64, 3), (64, 256, 1)]
    layers = [x for step in steps for x in (conv(*step), nn.GroupNorm(32, step[1]), ReLU())]
    return Sequential(*layers, conv(256, 64, 1))


@block(1, 128, 32, 32)
def diffusion_decoder() -> nn.Module:
    body = residual(*(x for _ in range(2) for x in (nn.GroupNorm(32, 128), SiLU(), conv(128, 128))))
    return Sequential(conv(128, 128, 1), body, nn.Upsample(scale_factor=2), conv(128, 32))


@block(8, 128, 8, 8)
def dcgan() -> nn.Module:
    up = partial(nn.ConvTranspose2d, kernel_size=4, stride=2, padding=1)
    return Sequential(up(128, 64), BatchNorm2d(64), ReLU(), up(64, 32), BatchNorm2d(32), ReLU(), up(32, 3))


@block(1, 64, 64, 64)
def cyclegan() -> nn.Module:
    body = nn.ReflectionPad2d(1), nn.Conv2d(64, 64, 3), nn.InstanceNorm2d(64), ReLU()
    up = nn.ConvTranspose2d(64, 32, 3, 2, 1, 1), nn.InstanceNorm2d(32), ReLU()
    return Sequential(*body, *up, nn.ReflectionPad2d(3), nn.Conv2d(32, 3, 7), nn.Tanh())


@block(1, 3, 64, 64)
def super_resolution() -> nn.Module:
    twice = conv(32, 128), nn.PixelShuffle(2), nn.PReLU(32), conv(32, 12), nn.PixelShuffle(2)
    return Sequential(conv(3, 32), nn.PReLU(32), *twice)


@block(1, 3, 224, 224)
def convnext() -> nn.Module:
    body = residual(conv(96, 96, 7, groups=96), with_axis_last(1, nn.LayerNorm(96), mlp(96, 384)))
    return Sequential(nn.Conv2d(3, 96, 4, 4), with_axis_last(1, nn.LayerNorm(96)), body)


@block(4, 40, 28, 28)
def efficientnet() -> nn.Module:
    gate = Sequential(nn.AdaptiveAvgPool2d(1), conv(240, 10, 1), SiLU(), conv(10, 240, 1), nn.Sigmoid())
    wide = conv_bn(40, 240, 1, SiLU), conv_bn(240, 240, 5, SiLU, groups=240)
    return residual(*wide, Wired(lambda x, gate: x * gate(x), gate), conv_bn(240, 40, 1, nn.Identity))


@block(4, 24, 28, 28)
def shufflenet() -> nn.Module:
    def wiring(x: Any, body: Any) -> Any:
        kept, changed = x.chunk(2, 1)
        return torch.cat([kept, body(changed)], 1).unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)

    def unit() -> nn.Module:
        depthwise = conv_bn(58, 58, 3, nn.Identity, groups=58)
        return Wired(wiring, Sequential(conv_bn(58, 58, 1, ReLU), depthwise, conv_bn(58, 58, 1, ReLU)))

    return Sequential(conv(24, 116, 1), unit(), unit(), conv(116, 24, 1))


@block(1, 64, 56, 56)
def densenet() -> nn.Module:
    layers = (
        beside_its_input(BatchNorm2d(width), ReLU(), conv_bn(width, 128, 1, ReLU), conv(128, 32))
        for width in range(64, 192, 32)
    )
    return Sequential(*layers, BatchNorm2d(192), ReLU(), conv(192, 96, 1), nn.AvgPool2d(2))


@block(1, 256, 20, 20)
def yolo_pools() -> nn.Module:
    def wiring(x: Any, pool: Any) -> Any:
        return torch.cat([x, once := pool(x), twice := pool(once), pool(twice)], 1)

    pools = Wired(wiring, nn.MaxPool2d(5, 1, 2))
    return Sequential(conv_bn(256, 128, 1, SiLU), pools, conv_bn(512, 256, 1, SiLU))


@block(2, 64, 56, 56)
def spatial_attention() -> nn.Module:
    def wiring(x: Any, gate: Any) -> Any:
        return x * gate(torch.cat([x.mean(1, True), x.amax(1, True)], 1)).sigmoid()

    return Sequential(conv(64, 64), Wired(wiring, conv(2, 1, 7)), conv(64, 64, 1))


@block(128, 1, 28, 28, dynamic=(0,))
def lenet() -> nn.Module:
    features = (x for step in ((1, 6), (6, 16)) for x in (nn.Conv2d(*step, 5), ReLU(), nn.MaxPool2d(2)))
    return Sequential(*features, nn.Flatten(), Linear(256, 120), ReLU(), Linear(120, 10), nn.LogSoftmax(1))


@block(8, 3, 1024)
def pointnet() -> nn.Module:
    steps = (3, 64), (64, 128), (128, 256)
    layers = (x for step in steps for x in (nn.Conv1d(*step, 1), BatchNorm1d(step[1]), ReLU()))
    return Wired(lambda x, body: body(x).amax(2), Sequential(*layers))


@block(4, 196, 512, dynamic=(0,))
def mlp_mixer() -> nn.Module:
    return residual(nn.LayerNorm(512), with_axis_last(1, mlp(196, 256)))


@block(2, 400, 256, dynamic=(0, 1))
def conformer() -> nn.Module:
    depthwise = nn.Conv1d(256, 256, 31, padding=15, groups=256), BatchNorm1d(256), SiLU()
    body = with_axis_last(1, nn.Conv1d(256, 512, 1), nn.GLU(1), *depthwise, nn.Conv1d(256, 256, 1))
    return residual(nn.LayerNorm(256), body)


@block(1, 128, 400)
def vocoder() -> nn.Module:
    dilated = residual(nn.LeakyReLU(0.1), nn.Conv1d(64, 64, 7, padding=9, dilation=3))
    last = nn.ConvTranspose1d(64, 32, 4, 2, 1), nn.LeakyReLU(0.1), nn.Conv1d(32, 1, 7, padding=3)
    return Sequential(nn.ConvTranspose1d(128, 64, 16, 8, 4), dilated, nn.LeakyReLU(0.1), *last)


@block(4, 32, 2000)
def wavenet() -> nn.Module:
    def gate(x: Any) -> Any:
        return x[:, :32].tanh() * x[:, 32:].sigmoid()

    def layer(gap: int) -> nn.Module:
        causal = nn.ZeroPad1d((gap, 0)), nn.Conv1d(32, 64, 2, dilation=gap)
        return residual(*causal, Wired(gate), nn.Conv1d(32, 32, 1))

    return Sequential(*map(layer, (1, 4, 16)))


@block(512, 27, 16, dynamic=(0,))
def recommender() -> nn.Module:
    def interactions(x: Any) -> Any:
        return torch.cat([x[:, 0], (x @ x.transpose(1, 2)).tril(-1).flatten(1)], 1)

    return Sequential(Wired(interactions), Linear(745, 128), BatchNorm1d(128), ReLU(), Linear(128, 1))


@block(600, 64)
def graph_attention() -> nn.Module:
    def wiring(x: Any, values: Any, sides: Any) -> Any:
        scores = sides(found := values(x))
        return F.elu(F.leaky_relu(scores[:, :1] + scores[:, 1], 0.2).softmax(1) @ found)

    return Wired(wiring, Linear(64, 64), Linear(64, 2))


@block(512, 48, 3, dynamic=(0, 1))
def radiance_field() -> nn.Module:
    def wiring(x: Any, body: Any) -> Any:
        angles = (x[..., None] * 2.0 ** torch.arange(6)).flatten(-2)
        found = body(torch.cat([x, angles.sin(), angles.cos()], -1))
        density = F.softplus(found[..., 3]) * 0.1
        weights = (-density.cumsum(1)).exp() * density
        return (weights[..., None] * found[..., :3].sigmoid()).sum(1)

    return Wired(wiring, Sequential(Linear(39, 64), ReLU(), Linear(64, 64), ReLU(), Linear(64, 4)))


def _attend(x: Any, heads: int, score: Callable[[Any], Any]) -> Any:
    """Written out, for queries, keys and values side by side."""
    q, k, v = x.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return (score(q @ k.transpose(2, 3) * q.shape[3] ** -0.5) @ v).transpose(1, 2).flatten(2)


@block(1, 28, 28, 96, dynamic=(0,))
def swin() -> nn.Module:
    def wiring(x: Any, norm: Any, qkv: Any, biases: Any, merge: Any) -> Any:
        windows = norm(x).roll((-3, -3), (1, 2)).reshape(-1, 4, 7, 4, 7, 96).transpose(2, 3)
        bias = biases((torch.arange(49)[:, None] - torch.arange(49)).abs()).permute(2, 0, 1)
        mixed = _attend(qkv(windows.reshape(-1, 49, 96)), 3, lambda scores: (scores + bias).softmax(3))
        x = x + mixed.reshape(-1, 4, 4, 7, 7, 96).transpose(2, 3).reshape(x.shape).roll((3, 3), (1, 2))
        return merge(torch.cat([x[:, i::2, j::2] for j in (0, 1) for i in (0, 1)], 3))

    merge = Sequential(nn.LayerNorm(384), Linear(384, 192))
    return Wired(wiring, nn.LayerNorm(96), Linear(96, 288), nn.Embedding(49, 3), merge)


@block(2, 200, 256, dynamic=(0, 1))
def relative_attention() -> nn.Module:
    def shifted(scores: Any) -> Any:
        moved = F.pad(scores, (1, 0)).flatten(2)[..., scores.shape[2] :].reshape(scores.shape)
        return (scores + moved).softmax(3)

    return residual(Wired(lambda x, qkv: _attend(qkv(x), 4, shifted), Linear(256, 768)), Linear(256, 256))


@block(2, 256, 256, dynamic=(0, 1))
def rotary_pairs() -> nn.Module:
    def wiring(x: Any, qkv: Any, norm: Any) -> Any:
        q, k, v = qkv(x).unflatten(2, (3, 4, 64)).permute(2, 0, 3, 1, 4)
        angles = torch.arange(x.shape[1])[:, None] * 0.8 ** torch.arange(32)
        cos, sin = angles.cos(), angles.sin()
        pairs = ((own[..., ::2], own[..., 1::2]) for own in (q, k))
        q, k = (norm(torch.stack([a * cos - b * sin, a * sin + b * cos], 4).flatten(3)) for a, b in pairs)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    return Wired(wiring, Linear(256, 768), nn.LayerNorm(64))


@block(1, 48, 64, 64)
def channel_attention() -> nn.Module:
    def wiring(x: Any, qkv: Any) -> Any:
        q, k, v = qkv(x).flatten(2).unflatten(1, (3, 2, 24)).unbind(1)
        scores = F.normalize(q, dim=3) @ F.normalize(k, dim=3).transpose(2, 3)
        return (scores.softmax(3) @ v).reshape(x.shape)

    qkv = Sequential(with_axis_last(1, nn.LayerNorm(48)), conv(48, 144, 1), conv(144, 144, groups=144))
    return residual(Wired(wiring, qkv), conv(48, 48, 1))


@block(1, 64, 40, 40)
def detection_head() -> nn.Module:
    def wiring(x: Any, boxes: Any, classes: Any) -> Any:
        bins = boxes(x).flatten(2).unflatten(1, (4, 16)).softmax(2)
        near, far = (bins * torch.arange(16.0)[:, None]).sum(2).chunk(2, 1)
        best = classes(x).flatten(2).sigmoid().amax(1, True)
        return torch.cat([(far - near) / 2, far + near, best], 1).transpose(1, 2)

    return Wired(wiring, *(Sequential(conv_bn(64, 64, 3, SiLU), conv(64, size, 1)) for size in (64, 80)))


@block(1, 32, 48, 64)
def optical_flow() -> nn.Module:
    def wiring(x: Any, features: Any, flow: Any, head: Any) -> Any:
        found = features(x)
        grid = flow(found).tanh().permute(0, 2, 3, 1)
        warped = F.pad(F.grid_sample(found, grid, align_corners=True), (1, 1, 1, 1))
        height, width = x.shape[2:]
        shifts = (warped[:, :, i : i + height, j : j + width] for i in range(3) for j in range(3))
        return head(torch.stack([(found * shift).mean(1) for shift in shifts], 1))

    return Wired(wiring, conv(32, 32), conv(32, 2), conv(9, 32))


@block(2, 16, 8, 28, 28)
def video() -> nn.Module:
    space, time = nn.Conv3d(16, 48, (1, 3, 3), padding=(0, 1, 1)), nn.Conv3d(48, 32, (3, 1, 1), 1, (1, 0, 0))
    pools = nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1)), nn.AdaptiveAvgPool3d(1)
    return Sequential(space, nn.BatchNorm3d(48), ReLU(), time, nn.BatchNorm3d(32), ReLU(), *pools)


@block(1, 64, 28, 28)
def inception() -> nn.Module:
    thin = nn.Conv2d(32, 32, (1, 7), padding=(0, 3)), ReLU(), nn.Conv2d(32, 48, (7, 1), padding=(3, 0))
    branches = (
        conv_bn(96, 48, 1, ReLU),
        Sequential(conv_bn(96, 32, 1, ReLU), *thin),
        Sequential(nn.AvgPool2d(3, 1, 1), conv_bn(96, 32, 1, ReLU)),
        Sequential(conv_bn(96, 64, 1, ReLU), conv_bn(64, 64, 3, ReLU, groups=16)),
    )
    joined = Wired(lambda x, *branches: torch.cat([branch(x) for branch in branches], 1), *branches)
    return Sequential(conv_bn(64, 96, 1, ReLU), joined, nn.MaxPool2d(3, 2), conv(192, 64, 1))


@block(2, 512, 3, dynamic=(0,))
def edge_convolution() -> nn.Module:
    def wiring(x: Any, embed: Any, edges: Any) -> Any:
        nearest = (x[:, :, None] - x[:, None]).square().sum(3).topk(16, largest=False).indices
        own = embed(x)
        others = own[torch.arange(x.shape[0])[:, None, None], nearest]
        return edges(torch.cat([others - own[:, :, None], own[:, :, None].expand_as(others)], 3)).amax(2)

    return Wired(wiring, Linear(3, 32), Sequential(Linear(64, 64), nn.LeakyReLU(0.2)))


@block(2, 64, 1024)
def vector_quantizer() -> nn.Module:
    def wiring(x: Any, encode: Any, codes: Any, decode: Any) -> Any:
        found = encode(x).transpose(1, 2)
        nearest = (codes.weight.square().sum(1) - 2 * found @ codes.weight.T).argmin(2)
        return decode((found + codes(nearest)).transpose(1, 2))

    return Wired(wiring, nn.Conv1d(64, 32, 4, 2, 1), nn.Embedding(256, 32), nn.ConvTranspose1d(32, 64, 4, 2))


@block(2, 64, 32, 32)
def style_modulation() -> nn.Module:
    def wiring(x: Any, style: Any, body: Any) -> Any:
        scale, shift = style(x.mean((2, 3)))[..., None, None].chunk(2, 1)
        found = F.leaky_relu(body(x), 0.2)
        found = found * found.square().mean(1, True).add(1e-8).rsqrt()
        return F.avg_pool2d(F.instance_norm(found) * (1 + scale) + shift, 3, 1, 1)

    return Sequential(Wired(wiring, Linear(64, 128), conv(64, 64)), conv(64, 3, 1))
