"""Close the gaps between Triton's interpreter and a GPU. Needs TRITON_INTERPRET=1."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_TORCH = {
    tl.float32: (torch.float32, np.float32),
    tl.float16: (torch.float16, np.float16),
    tl.bfloat16: (torch.bfloat16, np.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, np.uint8),
}


def _convert_float(data, source, target, rounding):
    """The interpreter's own truncates bfloat16, drops FP8's rounding carry and loses NaN."""
    x = torch.from_numpy(np.array(data, order="C")).view(_TORCH[source][0])
    return x.to(_TORCH[target][0]).view(torch.uint8).numpy().view(_TORCH[target][1])


def _dot(self, a, b, c, *precision):
    """In float64, which is exact here and far quicker than NumPy's integer product."""
    x, y = (
        _convert_float(t.data, tl.float8e4nv, tl.float32, None) if t.dtype.is_fp8() else t.data
        for t in (a, b)
    )
    product = x.astype(np.float64) @ y.astype(np.float64) + c.data
    return interpreter.TensorHandle(product.astype(c.data.dtype), c.dtype.scalar)


def _once(patch):
    """Every call of a device function patches the language anew, which is most of the time."""
    done = set()

    def patched(function):
        if not done:
            patch(function)
            patch(tl.standard.zeros.fn)
            tl.tensor.__index__ = lambda self: self.handle.data.item()  # NumPy 2.4 refuses int([1])
            done.add(True)
        return interpreter._LangPatchScope()

    return patched


def mend():
    interpreter._convert_float = _convert_float
    interpreter.InterpreterBuilder.create_dot = _dot
    interpreter._patch_lang = _once(interpreter._patch_lang)
    # A GPU's minimum and maximum skip NaN unless asked not to.
    interpreter.InterpreterBuilder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    interpreter.InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    np.seterr(all="ignore")
