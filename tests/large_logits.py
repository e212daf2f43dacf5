"""Ways to turn Gaussian float32 Q, K and V into inputs on which 8 bits move much weight."""

import torch
import torch.nn.functional as F

SINK = 3  # the key


def _is_sink(k):
    return (torch.arange(k.shape[2]) == SINK)[:, None]


def large_norms(q, k, v):
    return 6 * q, 6 * k, v


def huge_key(q, k, v, norm=3000):
    """The queries hardly use its direction, so its logit is an ordinary sink's."""
    head_dim = q.shape[3]
    direction = F.normalize(torch.randn(head_dim), dim=0)
    across = q - (q @ direction)[..., None] * direction
    return (
        across + 5 * head_dim**0.5 / norm * direction,
        (norm * direction).where(_is_sink(k), k),
        v,
    )


def huge_key_with_an_empty_value(q, k, v):
    q, k, v = huge_key(q, k, v + 2)
    return q, k, (v / 100).where(_is_sink(k), v)


def huge_key_beside_a_mean(q, k, v):
    q, k, v = huge_key(q, k, v)
    return q, k + 3, v


def quiet_channel(q, k, v):
    """Balancing enlarges that channel of K, and with it the sink."""
    channel = torch.arange(q.shape[3]) == 5
    sink = 5 * q.shape[3] ** 0.5 * channel
    return q.where(~channel, 1 + q / 10), sink.where(_is_sink(k), k.where(~channel, k / 100)), v


LARGE_LOGITS = {
    make.__name__: make
    for make in (
        large_norms,
        huge_key,
        huge_key_with_an_empty_value,
        huge_key_beside_a_mean,
        quiet_channel,
    )
}


def strong_sink(q, k, v):
    channel = torch.arange(q.shape[3]) == 5
    sink = 1.5 * q.shape[3] ** 0.5 * channel
    return q + 8 * channel, sink.where(_is_sink(k), k), (v / 100).where(_is_sink(k), v)


def self_attention(q, k, v):
    """For as many queries as keys, each of which takes most of its own query's weight."""
    return q, k / 2**0.5 + 11 * q.shape[3] ** -0.5 * q, v


# No logit of these is coarse, but their rows of dS are small differences of large numbers.
PEAKED_ROWS = {make.__name__: make for make in (strong_sink, self_attention)}
