"""Computing in 16 bits."""

import contextlib
from collections.abc import Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


@contextlib.contextmanager
def mixed_precision(device: torch.device, precision: torch.dtype) -> Iterator[None]:
    """Matrix products in `precision`; the weights stay in 32 bits."""
    half, kernels = precision != torch.float32, contextlib.ExitStack()
    if half and device.type == "cpu":  # there, fused attention's backward pass is slow
        kernels.enter_context(sdpa_kernel(SDPBackend.MATH))
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # or it would work in 32
    with kernels, torch.autocast(device.type, precision, half):
        yield
