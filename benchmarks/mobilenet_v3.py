"""The layers of MobileNetV3-Large, with seeded weights and the norms' statistics on noise."""

import torch
from torch import nn

# Taps, expanded channels, channels, whether it has squeeze-and-excite, whether it has hard-swish, and stride.
_BLOCKS = [
    (3, 16, 16, False, False, 1),
    (3, 64, 24, False, False, 2),
    (3, 72, 24, False, False, 1),
    (5, 72, 40, True, False, 2),
    *[(5, 120, 40, True, False, 1)] * 2,
    (3, 240, 80, False, True, 2),
    (3, 200, 80, False, True, 1),
    *[(3, 184, 80, False, True, 1)] * 2,
    (3, 480, 112, True, True, 1),
    (3, 672, 112, True, True, 1),
    (5, 672, 160, True, True, 2),
    *[(5, 960, 160, True, True, 1)] * 2,
]


def _layer(channels, filters, activation, taps=1, stride=1, groups=1):
    convolution = nn.Conv2d(channels, filters, taps, stride, taps // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(filters, momentum=1.0), activation())


class _Excite(nn.Sequential):
    def __init__(self, channels):
        squeezed = (channels + 16) // 32 * 8
        super().__init__(
            nn.Conv2d(channels, squeezed, 1), nn.ReLU(), nn.Conv2d(squeezed, channels, 1), nn.Hardsigmoid()
        )

    def forward(self, x):
        return x * super().forward(x.mean((2, 3), keepdim=True))


class _Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def mobilenet_v3():
    torch.manual_seed(0)
    channels = 16
    layers = [_layer(3, channels, nn.Hardswish, 3, 2)]
    for taps, expanded, filters, excites, is_hard, stride in _BLOCKS:
        activation = nn.Hardswish if is_hard else nn.ReLU
        block = [_layer(channels, expanded, activation)] if expanded != channels else []
        block += [_layer(expanded, expanded, activation, taps, stride, expanded)]
        block += [_Excite(expanded)] if excites else []
        block += [_layer(expanded, filters, nn.Identity)]
        layers.append((_Residual if (stride, channels) == (1, filters) else nn.Sequential)(*block))
        channels = filters
    layers += [_layer(channels, 960, nn.Hardswish), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000))
    with torch.no_grad():
        model(torch.randn(4, 3, 224, 224))
    return model.eval()
