"""Mixed precision: the wide layers of a training step multiply in bfloat16."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_CONVOLUTIONS = {functional.conv1d, functional.conv2d, functional.conv3d}
_WIDE = 512
"""In a layer with fewer inputs or outputs than this, casting costs more than it saves."""


class WideLayersInBfloat16(TorchFunctionMode):
    """Inside the block, convolutions and wide linear layers run under autocast, and give float32.

    Around a whole step, autocast would also round values and log-probabilities to three digits,
    which is coarser than the differences that losses take of them.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear or func in _CONVOLUTIONS:
            weight: Tensor = args[1] if len(args) > 1 else kwargs["weight"]
            is_wide = func in _CONVOLUTIONS or min(weight.shape[0], weight.shape[-1]) >= _WIDE
            if is_wide and weight.dtype == torch.float32:
                with torch.autocast(weight.device.type, torch.bfloat16, cache_enabled=False):
                    return func(*args, **kwargs).float()
        return func(*args, **kwargs)


def warn_unless_native(device: torch.device) -> None:
    """Without instructions for bfloat16, torch emulates it, several times slower than float32."""
    is_native = True
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "cpu" and hasattr(torch.cpu, "get_capabilities"):  # an older torch lacks it
        is_native = any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
    if not is_native:
        problem = f"This {device.type.upper()} has no bfloat16 arithmetic"
        warnings.warn(f"{problem}, so autocast slows training down. Leave it off.", stacklevel=1)
