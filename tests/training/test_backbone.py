import pytest
import timm
import torch

from raspireader_pad.errors import ConfigError
from raspireader_pad.training.members.backbone import BackboneClassifier
from raspireader_pad.training.optimizers import create_optimizers, step_optimizers


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(
    "name",
    ["mobilenetv3_small_100", "tf_efficientnet_lite0", "test_efficientnet", "test_resnet", "test_convnext"],
)
def test_each_network_family_takes_a_training_step(name, channel_count):
    torch.manual_seed(0)
    classifier = BackboneClassifier(timm.create_model(name, in_chans=channel_count), name)
    assert all(module.training for module in classifier.modules())
    crops = torch.randint(256, (4, 48, 48, channel_count), dtype=torch.uint8)
    logits, _ = classifier(crops)
    step_optimizers(logits.mean(), *create_optimizers(classifier, 1e-4, 1e-3))
    assert logits.shape == (4,)
    assert classifier(crops)[0].mean() < logits.mean()
    # DistributedDataParallel requires a gradient for every trainable parameter.
    assert all(parameter.grad is not None for parameter in classifier.parameters() if parameter.requires_grad)


def test_adapted_network_keeps_its_pretrained_state():
    network = timm.create_model("mobilenetv3_small_100", in_chans=1)
    pretrained = {name: value.clone() for name, value in network.state_dict().items()}
    classifier = BackboneClassifier(network, "test")
    adapted = classifier.network.state_dict()
    assert torch.equal(adapted.pop("conv_stem.weight")[:, :1], pretrained["conv_stem.weight"])
    assert all(torch.equal(value, pretrained[name]) for name, value in adapted.items())
    assert classifier.logit_layer.in_features == 40  # the first of its two stages with a stride of 16


def test_transformer_is_refused():
    with pytest.raises(ConfigError, match="expected a convolutional network"):
        BackboneClassifier(timm.create_model("test_vit"), "test_vit")
