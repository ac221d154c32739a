"""Our own recipe: all forms compete for the budget, and every layer is refitted."""

from collections.abc import Sequence

from hssvd_onnx import passes
from hssvd_onnx.compression.methods.base import Method
from hssvd_onnx.passes import ExactPass, LossyPass, RestructuringPass
from hssvd_onnx.passes.exact.gates import FuseGates
from hssvd_onnx.targets import Capabilities


class Recipe(Method):
    """All of it but the choice of forms."""

    needs_data = seeks_speed = refits_whole_layers = True
    default_saving = "latency"

    def exact_passes(self, target: Capabilities) -> Sequence[ExactPass]:
        chosen: list[ExactPass] = [
            passes.fold_batch_normalization,
            passes.roll_cells,
            FuseGates(natives=target.is_this_machine or self.saves != "latency"),  # an NPU has its own LSTM and GRU
            passes.remove_dead_channels,
            passes.hoist_token_selection,
            passes.merge_linear_layers,
            passes.split_low_rank,
        ]
        if target.pads_channels and self.saves == "latency":  # these trade MACs for time
            chosen += [passes.pair_columns, passes.rearrange_thin_convolutions, passes.remove_split_concat]
        return chosen

    def preparing_passes(self) -> Sequence[ExactPass]:
        return [passes.unfuse_projections]

    def finishing_passes(self) -> Sequence[ExactPass]:
        return [] if self.saves == "size" else [passes.fold_query_key]  # the fold adds parameters


class Auto(Recipe):
    name, parameters = "auto", ("without",)

    def lossy_passes(self) -> Sequence[LossyPass]:
        axes = {"rank": passes.factorize, "width": passes.narrow}
        return [lossy for axis, lossy in axes.items() if axis not in self.options.without]

    def restructuring_passes(self) -> Sequence[RestructuringPass]:
        every = passes.lower_resolution, passes.merge_tokens, passes.cheapen_activations, passes.drop_blocks
        return [x for x in every if x.axis not in self.options.without]

    def check_without_data(self) -> None:
        """Without a budget either, it makes only exact rewrites."""
        if self.budget:
            super().check_without_data()


class Factorize(Recipe):
    name = "factorize"

    def lossy_passes(self) -> Sequence[LossyPass]:
        return [passes.factorize]


class Narrow(Recipe):
    name = "narrow"

    def lossy_passes(self) -> Sequence[LossyPass]:
        return [passes.narrow]


class Alone(Recipe):
    """For a lossy pass that is run by itself. It has the options of another method."""

    def __init__(self, method: Method, lossy: LossyPass | RestructuringPass) -> None:
        super().__init__(method.options, method.budget)
        self.name, self._lossy = lossy.name, lossy

    def lossy_passes(self) -> Sequence[LossyPass]:
        return [self._lossy] if isinstance(self._lossy, LossyPass) else []

    def restructuring_passes(self) -> Sequence[RestructuringPass]:
        return [self._lossy] if isinstance(self._lossy, RestructuringPass) else []
