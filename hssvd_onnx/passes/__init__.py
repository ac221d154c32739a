"""The rewrites. Calling one takes a `ModelProto` and returns a new one, and its `run` also says what it did."""

from hssvd_onnx.analysis.layers import Factor, Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.passes.base import Match, Pass, PassResult, Skip
from hssvd_onnx.passes.candidates import Candidates, LayerCandidates, Sizes, WidthCandidates
from hssvd_onnx.passes.exact.base import ExactPass
from hssvd_onnx.passes.exact.batch_normalization import FoldBatchNormalization
from hssvd_onnx.passes.exact.column_pairs import PairColumns
from hssvd_onnx.passes.exact.gates import FuseGates
from hssvd_onnx.passes.exact.layout import SimplifyLayout
from hssvd_onnx.passes.exact.linear_chains import MergeLinearLayers
from hssvd_onnx.passes.exact.one_row import LiftConvolutions
from hssvd_onnx.passes.exact.query_key import FoldQueryKey
from hssvd_onnx.passes.exact.redundancy import RemoveDeadChannels, SplitLowRank
from hssvd_onnx.passes.exact.rolling import RollCells
from hssvd_onnx.passes.exact.split_concat import RemoveSplitConcat
from hssvd_onnx.passes.exact.thin_convolutions import RearrangeThinConvolutions
from hssvd_onnx.passes.exact.token_selection import HoistTokenSelection
from hssvd_onnx.passes.exact.unfuse import UnfuseProjections
from hssvd_onnx.passes.factorization.all_forms import Factorize
from hssvd_onnx.passes.float16 import StoreFloat16
from hssvd_onnx.passes.lossy import LossyPass, Proposals, propose
from hssvd_onnx.passes.pruning.all_forms import Narrow
from hssvd_onnx.passes.quantization.alone import Quantize
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.restructuring.activations import CheapenActivations
from hssvd_onnx.passes.restructuring.base import RestructuringPass
from hssvd_onnx.passes.restructuring.depth import DropBlocks
from hssvd_onnx.passes.restructuring.resolution import LowerResolution
from hssvd_onnx.passes.restructuring.tokens import MergeTokens
from hssvd_onnx.passes.state import RewriteState

__all__ = [
    "CalibratedModel",
    "Candidates",
    "ExactPass",
    "Factor",
    "Layer",
    "LayerCandidates",
    "LossyPass",
    "Match",
    "ModelAnalysis",
    "Pass",
    "PassResult",
    "Proposals",
    "Refit",
    "RestructuringPass",
    "RewriteState",
    "Sizes",
    "Skip",
    "WidthCandidates",
    "cheapen_activations",
    "drop_blocks",
    "factorize",
    "fold_batch_normalization",
    "fold_query_key",
    "fuse_gates",
    "hoist_token_selection",
    "lift_convolutions",
    "lower_resolution",
    "merge_linear_layers",
    "merge_tokens",
    "narrow",
    "pair_columns",
    "propose",
    "quantize",
    "rearrange_thin_convolutions",
    "remove_dead_channels",
    "remove_split_concat",
    "roll_cells",
    "simplify_layout",
    "split_low_rank",
    "store_float16",
    "unfuse_projections",
]

fold_batch_normalization = FoldBatchNormalization()
fold_query_key = FoldQueryKey()
fuse_gates = FuseGates()
hoist_token_selection = HoistTokenSelection()
lift_convolutions = LiftConvolutions()
merge_linear_layers = MergeLinearLayers()
pair_columns = PairColumns()
rearrange_thin_convolutions = RearrangeThinConvolutions()
remove_dead_channels = RemoveDeadChannels()
remove_split_concat = RemoveSplitConcat()
roll_cells = RollCells()
simplify_layout = SimplifyLayout()
split_low_rank = SplitLowRank()
unfuse_projections = UnfuseProjections()
store_float16 = StoreFloat16()
factorize = Factorize()
narrow = Narrow()
cheapen_activations = CheapenActivations()
drop_blocks = DropBlocks()
lower_resolution = LowerResolution()
merge_tokens = MergeTokens()
quantize = Quantize()
