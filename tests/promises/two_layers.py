"""The models that the released profiles and capture were tuned on."""

import torch
import torch.nn.functional as F


class Attention(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, x):
        return F.scaled_dot_product_attention(x, x.flip(2), x + 1, **self.options)


class TwoLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.config = {"num_layers": 2}
        self.first = Attention(attn_mask=torch.arange(12)[None] < 9, scale=0.25)
        self.second = Attention(is_causal=True)

    def forward(self, x):
        return self.first(x), self.second(x)


class OneUnmasked(TwoLayers):
    """Its first layer can take a density."""

    def __init__(self):
        super().__init__()
        self.first = Attention()


def tokens(count=12):
    return torch.arange(64.0 * count).mul(0.37).sin().view(1, 2, count, 32)
