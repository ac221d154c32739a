"""hssvd-onnx as a pass of Microsoft's Olive. Needs `pip install olive-ai requests 'opentelemetry-sdk<1.40'`:

python samples/olive_pass.py samples/cnn.onnx samples/calibration.npz small.onnx
"""

import sys

from olive.hardware import AcceleratorSpec
from olive.model import ONNXModelHandler
from olive.model.utils import resolve_onnx_path
from olive.passes import Pass
from olive.passes.olive_pass import create_pass_from_dict
from olive.passes.onnx.common import get_external_data_config, model_proto_to_olive_model
from olive.passes.pass_config import BasePassConfig, PassConfigParam

import hssvd_onnx


class LowRank(Pass):
    """Factorize and narrow a model's layers."""

    @classmethod
    def _default_config(cls, accelerator_spec: AcceleratorSpec) -> dict[str, PassConfigParam]:
        return {
            "calibration": PassConfigParam(type_=str, required=True, description="The path of sample inputs."),
            "flops": PassConfigParam(type_=float, default_value=0.5, description="The share of MACs to keep."),
            **get_external_data_config(),
        }

    def _run_for_config(
        self, model: ONNXModelHandler, config: BasePassConfig, output_model_path: str
    ) -> ONNXModelHandler:
        optimized, _ = hssvd_onnx.optimize(model.model_path, config.calibration, flops=config.flops)
        return model_proto_to_olive_model(optimized, resolve_onnx_path(output_model_path), config)


if __name__ == "__main__":
    source, calibration, output = sys.argv[1:]
    step = create_pass_from_dict(LowRank, {"calibration": calibration}, disable_search=True)
    print(step.run(ONNXModelHandler(source), output).model_path)
