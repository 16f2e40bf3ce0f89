"""A second device for machines that have none.

Its tensors say that they are on "meta", but hold values and compute on the CPU. As on a GPU, they
do not mix with tensors of the CPU, apart from single numbers and indices, and are no numpy arrays.
"""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        form = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = cls._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device="meta", **form)
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, dict(kwargs or {}))

    def __repr__(self):
        return f"Remote({self.held})"

    def tolist(self):
        return self.held.tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("A tensor on the GPU is no numpy array.")
        return self.held.numpy().copy()


def _is_remote(device):
    return device is not None and torch.device(device).type == "meta"


def _run(func, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    remote = any(isinstance(tensor, Remote) for tensor in tensors)
    if remote and func.overloadpacket is not aten.copy_:
        operands = [args[0], *args[2:3]] if func.overloadpacket in _INDEXING else tensors
        written = tensors[0] if func._schema.is_mutable else None
        if any(not isinstance(x, Remote) and (x.ndim or x is written) for x in operands):
            raise RuntimeError(f"{func} got tensors on two devices.")
    if kwargs.get("device") is not None:
        remote, kwargs["device"] = _is_remote(kwargs["device"]), torch.device("cpu")
    owners = {id(getattr(tensor, "held", tensor)): tensor for tensor in tensors}
    args, kwargs = tree_map_only(Remote, lambda tensor: tensor.held, (args, kwargs))

    def placed(result):
        if func._schema.is_mutable and id(result) in owners:
            return owners[id(result)]
        return Remote(result) if remote else result

    return tree_map_only(torch.Tensor, placed, func(*args, **kwargs))


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, dict(kwargs or {}))


class _PythonValues(TorchFunctionMode):
    """torch would turn these into true meta tensors, which hold nothing."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name in ("tensor", "as_tensor") and _is_remote(kwargs.get("device")):
            return func(*args, **kwargs | {"device": "cpu"}).to("meta")
        if name == "new_tensor" and isinstance(args[0], Remote):
            return Remote(args[0].held.new_tensor(*args[1:], **kwargs))
        if name in ("__getitem__", "__setitem__") and isinstance(args[0], Remote):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = [torch.tensor(i) if isinstance(i, list | np.ndarray) else i for i in index]
            values = [torch.as_tensor(value, dtype=args[0].dtype) for value in args[2:]]
            args = args[0], tuple(index), *values
        return func(*args, **kwargs)


@contextmanager
def pretend_gpu():
    """Gives the device."""
    fused = mock.patch("torch.optim.optimizer._get_fused_kernels_supported_devices")
    # A parameter that moves to a GPU stays the same object.
    swapping = mock.patch("torch.__future__._swap_module_params_on_conversion", True)
    with fused as devices, swapping, _PythonValues(), _Operations():
        devices.return_value = ["cpu", "meta"]
        yield torch.device("meta")
