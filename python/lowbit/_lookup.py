"""The operator that looks rows of a layer's weights up."""

import ctypes

import torch

from . import _ops, _tensors
from ._library import Lookup, LowbitError, library


def _output(key: str, k: int, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return ids.new_empty((*ids.shape, k), dtype=dtype)


def _real(key: str, k: int, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    engine = _ops.engine_of(key)
    _tensors.check_device("ids", ids, engine.device)
    id_dtype = _tensors.constant("the type of ids", _tensors.ID_DTYPES, ids.dtype)
    ids, y = ids.contiguous(), _output(key, k, ids, dtype)
    # A GPU's ids could be read only by waiting for it.
    if not ids.is_cuda:
        wide = ids.long()
        if len(bad := wide[(wide < 0) | (wide >= engine.n)]):
            raise LowbitError(
                f"a token has the id {int(bad[0])}, but the table has {engine.n} rows"
            )
    lookup = Lookup(
        m=ids.numel(),
        ids=ids.data_ptr(),
        id_dtype=id_dtype,
        y=_tensors.matrix("y", y.view(-1, k)),
        stream=_tensors.current_stream(engine.device),
    )
    library().lowbit_layer_lookup(engine.handle, ctypes.byref(lookup))
    return y


operator = _ops.define(
    "embed(str key, int k, Tensor ids, ScalarType dtype) -> Tensor", _real, _output
)
