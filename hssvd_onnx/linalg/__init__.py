"""Decompositions: arrays in, arrays out. `docs/api.md` describes the names below."""

from hssvd_onnx.linalg.folding import Folded, Hssvd, fold_shape, hssvd
from hssvd_onnx.linalg.forms import low_rank
from hssvd_onnx.linalg.tensors import tensor_train, train_matrix, tucker2
from hssvd_onnx.linalg.vbmf import vbmf_rank

__all__ = ["Folded", "Hssvd", "fold_shape", "hssvd", "low_rank", "tensor_train", "train_matrix", "tucker2", "vbmf_rank"]
