"""Each kernel against the reference backend, which is a far tighter judge than a fixed limit.

Their outputs differ by as much as either errs, since tiles and groups of keys differ and the CUDA
kernels round scales up to bfloat16. The size of the error must agree, though. Each input below
makes it depend on one step of the recipe, so a kernel that lacks or botches a step stands out.
"""

import pytest
import torch
from support import Backend, every_kernel, every_width, qkv

REFERENCE = Backend("reference")


def gaussian(q, k, v):
    pass


def outlier_channels(q, k, v):
    q[..., 3] *= 12
    k[..., 3] /= 12
    k[..., 40] *= 12
    q[..., 40] /= 12
    v[..., 9] *= 30


def means(q, k, v):
    k += 6
    v[..., ::2] += 3


def uneven_values(q, k, v):
    v *= torch.randn_like(v[..., :1]).exp()


def ignored_outliers(q, k, v):
    q[..., 0], k[..., 7::50, 0] = 2, -200
    v[..., 7::50, :] *= 100


def sink(q, k, v):
    q[..., 0], k[..., 0] = 4, 0
    k[..., 0, 0] = 2.5 * q.shape[-1] ** 0.5
    v += 2
    v[..., 0, :] = 0.01


@every_kernel
@every_width
@pytest.mark.parametrize(
    "change", [gaussian, outlier_channels, means, uneven_values, ignored_outliers, sink]
)
def test_a_kernel_errs_as_much_as_the_reference(backend, head_dim, change):
    q, k, v = qkv(200, 700, head_dim, heads=4, dtype=torch.float16)
    change(q, k, v)
    exact = REFERENCE.exact(q, k, v)
    spread = exact.std((0, 2), keepdim=True)  # so that every channel counts alike
    found, expected = (((x.attend(q, k, v) - exact) / spread).norm() for x in (backend, REFERENCE))
    assert 0.8 <= float(found / expected) <= 1.15
