"""torchvision's own architectures, made small."""

import warnings

import pytest
import torch
from network_tools import classifier, fit, randn, seeded
from torchvision.models import ConvNeXt, VisionTransformer
from torchvision.models.convnext import CNBlockConfig

import pyrofed


def images(rows, seed):
    """The class is the channel that is brighter, by eight standard errors."""
    y = torch.arange(rows) % 3
    return randn(rows, 3, 8, 8, seed=seed).float() + torch.eye(3)[y, :, None, None], y


def convnext(depth_rate=0.0):
    return ConvNeXt([CNBlockConfig(8, None, 2)], depth_rate, num_classes=3)


def transformer():
    """Its head starts at zero, so at first no other weight has any gradient."""
    return VisionTransformer(
        8, 4, num_layers=1, num_heads=2, hidden_dim=16, mlp_dim=16, num_classes=3
    )


@pytest.mark.parametrize("build", [convnext, transformer])
def test_it_learns_with_the_defaults_and_without_warnings(build):
    model = classifier(pyrofed.bayesian(seeded(build)))
    with warnings.catch_warnings(action="error", category=UserWarning):
        result = fit(model, [images(64, 0), images(40, 1)], pyrofed.IVONADMM(epochs=5), 12)
        assert result.score([images(90, 2)], draws=4).accuracy > 0.9
    assert set(result.evaluators.values()) == {"in minibatches by a recorded graph"}


def test_stochastic_depth_is_refused_with_its_fix():
    with pytest.raises(pyrofed.ModelError, match=r"StochasticDepth.*eval"):
        fit(classifier(pyrofed.bayesian(convnext(0.5))), [images(30, 0)], pyrofed.IVONADMM(), 1)
