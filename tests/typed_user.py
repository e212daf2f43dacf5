"""What a user's type checker makes of the package. `make lint` runs mypy on this file."""

from torch import Tensor
from typing_extensions import assert_type

from sageattn256 import sageattn, sageattn_varlen, scaled_dot_product_attention


def results(x: Tensor, flag: bool) -> None:
    assert_type(sageattn(x, x, x), Tensor)
    assert_type(sageattn(x, x, x, "NHD", attn_mask=x, dropout_p=0.0), Tensor)
    assert_type(sageattn(x, x, x, return_lse=False), Tensor)
    assert_type(sageattn(x, x, x, return_lse=True), tuple[Tensor, Tensor])
    assert_type(sageattn(x, x, x, return_lse=flag), Tensor | tuple[Tensor, Tensor])
    assert_type(sageattn_varlen(x, x, x, x, x, 1, 1), Tensor)
    assert_type(scaled_dot_product_attention(x, x, x), Tensor)
