"""A torch device that computes on the CPU, but like a card refuses to mix its tensors with the CPU's.

Registering it cannot be undone, so use it in a process of its own.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("card")
CARD = torch.device("card", 0)
aten = torch.ops.aten
CROSS_DEVICE = (aten.copy_.default, aten._to_copy.default, aten.index.Tensor, aten.index_put_.default)


class CardTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=CARD
        )
        tensor.held = held
        return tensor

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})


class OnCard(TorchDispatchMode):
    """Catches what makes a card's tensor out of none."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})


def _run(op, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    from_card = any(isinstance(tensor, CardTensor) for tensor in tensors)
    wanted = kwargs.get("device")
    to_card = wanted.type == "card" if wanted else from_card
    if not (from_card or to_card):
        return op(*args, **kwargs)
    if op not in CROSS_DEVICE and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"{op} got tensors on two devices")
    plain_args, plain_kwargs = tree_map_only(CardTensor, lambda tensor: tensor.held, (args, kwargs))
    result = op(*plain_args, **(plain_kwargs | {"device": torch.device("cpu")} if wanted else plain_kwargs))
    if op._schema.is_mutable:
        return kwargs.get("out", args[0])
    return tree_map_only(torch.Tensor, CardTensor, result) if to_card else result
