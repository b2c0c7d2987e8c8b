"""The convolutional networks, against torch's own image operations."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import iwae_dist
from iwae_dist.model.convolutional import Conv, FromPatches, ToPatches


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 9, 14), (2, 1, 4)])
def test_patches_are_neighbouring_pixels_and_lose_none(shape):
    images = torch.randn(6, *shape)
    patches = ToPatches(shape)(images.view(2, 3, -1))
    expected = F.unfold(F.pad(images, (0, -shape[2] % 4, 0, -shape[1] % 4)), 4, stride=4)
    assert torch.equal(patches.flatten(0, 1).flatten(1, 2), expected.mT)
    assert torch.equal(FromPatches(shape)(patches), images.view(2, 3, -1))


def test_a_convolution_keeps_examples_and_samples_apart():
    conv, grids = Conv(3, 5), torch.randn(2, 4, 6, 7, 3)
    expected = F.conv2d(grids[1, 2].permute(2, 0, 1), conv.weight, conv.bias, padding=1)
    torch.testing.assert_close(conv(grids)[1, 2], expected.permute(1, 2, 0))


@pytest.mark.parametrize(("network", "context"), [("conv", False), ("conv-decoder", True)])
def test_colour_images_of_any_size_train_and_load(network, context, tiny, tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).integers(0, 256, (40, 9, 14, 3), np.uint8))
    options = {"data.path": tmp_path / "x.npy", "data.test_path": None, "model.likelihood": "logistic"}
    options |= {"model.network": network, "model.channels": 32, "model.context": context, "out": tmp_path / "run"}
    results = iwae_dist.train("reference", tiny | options)
    assert 8 < results["bits_per_dim"] < 9.5  # uniform noise holds 8
    model = iwae_dist.load(tmp_path / "run")
    assert model.sample(2).shape == (2, 9, 14, 3)
    encoder_has_conv, decoder_has_conv = (
        any(isinstance(module, Conv) for module in half.modules()) for half in (model.encoders, model.decoders)
    )
    assert decoder_has_conv and encoder_has_conv == (network == "conv")


@pytest.mark.parametrize("network", ["conv", "conv-decoder"])
def test_conv_rejects_non_image_examples(network, tiny, tmp_path):
    np.save(tmp_path / "x.npy", np.eye(30))
    options = {"data.path": tmp_path / "x.npy", "data.test_path": None, "model.network": network}
    with pytest.raises(
        iwae_dist.UserError, match=r"convolutional model\.network takes images, not examples of shape \(30,\)"
    ):
        iwae_dist.train("reference", tiny | options | {"out": tmp_path / "run"})
    assert not (tmp_path / "run").exists()
