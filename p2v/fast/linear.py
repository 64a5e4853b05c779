"""A linear layer that uses all of an AMD processor's vector width.

PyTorch gives fp32 matrix products to MKL, which leaves AVX-512 unused on AMD. It gives convolutions
to oneDNN, which does use it, and a 1x1 convolution over channels-last rows is the same product.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from p2v.hardware import on_cpu

_CPU = torch.cpu.get_capabilities()
CONVOLUTION_IS_FASTER = "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f", False)
LEAST_MULTIPLICATIONS = 2**24  # below this, setting up a convolution costs more than it saves


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    in_fp32 = on_cpu(x) and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (CONVOLUTION_IS_FASTER and in_fp32 and x.numel() * len(weight) >= LEAST_MULTIPLICATIONS):
        return F.linear(x, weight, bias)
    image = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    return F.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
