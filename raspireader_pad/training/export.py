"""Export a trained network to ONNX, and verify the graph against PyTorch."""

import math

import numpy as np
import torch
from msgspec.structs import replace
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from raspireader_pad.errors import ModelError
from raspireader_pad.scoring.detector import MemberNetwork
from raspireader_pad.scoring.manifest import Member

_OPSET = 18
_TOLERANCE = 1e-3


@torch.no_grad()
def export_member(member: Member, scorer: nn.Module, examples: list[Tensor]) -> tuple[Member, bytes]:
    """Return `member` with its cost and test vector, and the ONNX graph of `scorer`.

    `examples` holds the crops of a few presentations. The first is traced, and all are used for comparison.
    """
    scorer = scorer.cpu().eval()
    examples = [crops.cpu() for crops in examples]
    try:
        graph = _convert_to_onnx(scorer, examples[0])
    except torch.onnx.OnnxExporterError as error:
        raise ModelError(
            f"member {member.name} cannot be exported to ONNX: {error.__cause__ or error}"
        ) from error
    network = MemberNetwork(graph)
    for crops in examples:
        actual, expected = network.compute_logits(crops.numpy()), scorer(crops)[0].numpy()
        if not np.allclose(actual, expected, _TOLERANCE, _TOLERANCE):
            raise ModelError(
                f"member {member.name}: the ONNX export does not agree with PyTorch: logits differ by up to "
                f"{np.abs(actual - expected).max():.3g} (tolerance {_TOLERANCE})"
            )
    if not math.isfinite(test_logit := network.compute_test_logit()):
        raise ModelError(f"member {member.name} diverged: its test logit is {test_logit}; try another --seed")
    with FlopCounterMode(display=False) as counter:
        scorer(examples[0])
    return replace(member, multiply_adds=counter.get_total_flops() // 2, test_logit=test_logit), graph


def _convert_to_onnx(scorer: nn.Module, example: Tensor) -> bytes:
    program = torch.onnx.export(
        scorer,
        (example,),
        input_names=["crops"],
        output_names=["logits", "features"],
        opset_version=_OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    # The exporter attaches a stack trace, with source paths, to every node.
    ClearMetadataAndDocStringPass()(program.model)
    return program.model_proto.SerializeToString()
