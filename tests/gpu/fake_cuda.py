"""Tensors whose device is `cuda` and whose values are on the CPU.

PyTorch dispatches them as CUDA's, autocast included. Unlike its own fake tensors they have values,
which matching and validation need. The backward pass does not run, for want of CUDA's streams.
"""

import ctypes
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("cuda", 0)  # With no index, PyTorch would ask the guard for one.
aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_CUDA, _META = 1, 14  # In c10's DeviceType.


class FakeCuda(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = held.shape, held.stride(), held.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=DEVICE)
        tensor.held = held
        return tensor

    def tolist(self):
        return self.held.tolist()

    def new_tensor(self, data):
        return FakeCuda(self.held.new_tensor(data))

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), keywords=None):
        return _compute(operator, arguments, keywords or {})


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        return _compute(operator, arguments, keywords or {})


def _compute(operator, arguments, keywords):
    kind = operator.overloadpacket
    tensors = [t for t in tree_leaves([arguments, keywords]) if isinstance(t, torch.Tensor)]
    is_cuda = any(tensor.is_cuda for tensor in tensors)
    # As on a card, only copies, indices and scalars may come from the CPU.
    operands = [arguments[0], *arguments[2:3]] if kind in _INDEXING else tensors
    if is_cuda and kind is not aten.copy_ and any(t.ndim and not t.is_cuda for t in operands):
        raise RuntimeError(f"{operator} was given tensors on both cuda and cpu.")
    if device := keywords.get("device"):
        is_cuda = device.type == "cuda"
        keywords = keywords | {"device": torch.device("cpu") if is_cuda else device}
    held, named = tree_map_only(FakeCuda, lambda tensor: tensor.held, (arguments, keywords))
    result = operator(*held, **named)
    if not is_cuda or (kind is aten.copy_ and not arguments[0].is_cuda):
        return result
    result = tree_map_only(torch.Tensor, FakeCuda, result)
    return return_and_correct_aliasing(operator, arguments, keywords, result)


@contextmanager
def fake_cuda(capability=(8, 6)):
    """Within this, DEVICE makes such tensors."""
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    guards = (ctypes.c_void_p * 15).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    card = {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "get_device_capability": lambda device=None: capability,
        "is_bf16_supported": lambda including_emulation=True: capability >= (8, 0),
    }
    # A CPU build has no device guard for CUDA. The meta device's does nothing.
    real, guards[_CUDA] = guards[_CUDA], guards[_META]
    torch._C._set_only_lift_cpu_tensors(True)  # Or torch.tensor goes to the device directly.
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # `.data =` loses the class.
    try:
        with mock.patch.multiple(torch.cuda, **card), _Factories():
            yield
    finally:
        guards[_CUDA] = real
        torch._C._set_only_lift_cpu_tensors(False)
        torch.__future__.set_overwrite_module_params_on_conversion(False)
