"""Linear layers that get the most out of a processor with AVX-512, through oneDNN.

Where no gradient is needed, oneDNN adds the bias and applies GELU within the product, and can keep the weights
in its own layout. With gradients, PyTorch gives fp32 products to MKL, which leaves AVX-512 unused on AMD. It gives
convolutions to oneDNN, and a 1x1 convolution over channels-last rows is the same product.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from p2v.hardware import on_cpu

Packed = dict[Tensor, Tensor | None]  # weights in oneDNN's layout

_CPU = torch.cpu.get_capabilities()
FUSING_IS_FASTER = _CPU.get("avx512_bw", False) and torch.backends.mkldnn.is_available()
CONVOLUTION_IS_FASTER = FUSING_IS_FASTER and "AMD" in _CPU.get("cpu_name", "")
LEAST_MULTIPLICATIONS = 2**22  # below this, setting up oneDNN costs more than it saves
_packed: ContextVar[Packed | None] = ContextVar("packed", default=None)


@contextmanager
def frozen(packed: Packed) -> Iterator[None]:
    """No gradients, and a promise that no weight changes for as long as the caller reuses `packed`."""
    earlier = _packed.set(packed)
    try:
        with torch.no_grad():
            yield
    finally:
        _packed.reset(earlier)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: nn.GELU | None = None) -> Tensor:
    is_large = on_cpu(x) and x.numel() * len(weight) >= LEAST_MULTIPLICATIONS
    dtype = torch.get_autocast_dtype("cpu") if is_large and torch.is_autocast_enabled("cpu") else x.dtype
    if is_large and FUSING_IS_FASTER and not torch.is_grad_enabled() and dtype in (torch.float32, torch.bfloat16):
        then, variant = ("gelu", gelu.approximate) if gelu else ("none", "")
        bias = bias if bias is None else bias.to(dtype)
        return torch.ops.mkldnn._linear_pointwise(x.to(dtype), _prepared(weight, dtype, x), bias, then, [], variant)
    if is_large and CONVOLUTION_IS_FASTER and dtype == torch.float32:
        image = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
        product = F.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
    else:
        product = F.linear(x, weight, bias)
    return gelu(product) if gelu else product


def _prepared(weight: Tensor, dtype: torch.dtype, x: Tensor) -> Tensor:
    """Packing pays only for a weight that is used again, so it waits for the second use."""
    packed = _packed.get()
    if packed is None or not isinstance(weight, nn.Parameter):
        return weight.to(dtype).contiguous()
    if weight not in packed:
        packed[weight] = None
    elif packed[weight] is None:
        packed[weight] = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), x.numel() // x.shape[-1])
    return weight.to(dtype) if (ready := packed[weight]) is None else ready


class FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
