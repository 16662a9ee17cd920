"""The convolution kernels, against torch's autograd."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from sb3_dpg import BatchNormDDPG
from sb3_dpg.deep.cpu.cnn import FusedCnn, ImageConverter
from sb3_dpg.deep.cpu.eligibility import can_fuse_cnn
from sb3_dpg.deep.cpu.stream import Stream
from sb3_dpg.deep.torch_layers import DdpgCNN
from tests.helpers import ImageObsEnv, make_small_model


@pytest.mark.parametrize(("shape", "n_channels"), [((2, 9, 64, 64), 32), ((19, 1, 25, 41), 32), ((17, 3, 50, 37), 21)])
def test_features_and_gradients_match_autograd(shape, n_channels):
    torch.manual_seed(0)
    extractor, stream = DdpgCNN(spaces.Box(0, 255, shape[1:], np.uint8)), Stream()
    extractor.cnn[4] = nn.Conv2d(32, n_channels, (3, 2))
    convert, cnn = ImageConverter(shape, stream), FusedCnn(extractor, shape, True, stream)
    for _ in range(2):  # a second pass must overwrite the gradients
        images = torch.randint(256, shape, dtype=torch.uint8)
        expected = extractor(images / 255)
        grad_features = torch.randn_like(expected)
        np.testing.assert_allclose(cnn.forward(convert(images.numpy())), expected.detach(), atol=1e-5)
        cnn.backward(grad_features.numpy())
        gradients = torch.autograd.grad(expected, list(extractor.parameters()), grad_features)
        for param, gradient in zip(extractor.parameters(), gradients, strict=True):
            np.testing.assert_allclose(cnn.gradients[param], gradient, atol=1e-4)


EDITS = {
    "none": lambda cnn: None,
    "padding": lambda cnn: cnn.__setitem__(4, nn.Conv2d(32, 32, 5, padding=1)),
    "activation": lambda cnn: cnn.__setitem__(1, nn.Tanh()),
    "assigned forward": lambda cnn: setattr(cnn[1], "forward", torch.tanh),
    "hook": lambda cnn: cnn[2].register_forward_hook(lambda _, __, outputs: 2 * outputs),
}


@pytest.mark.parametrize("edit", EDITS)
def test_predict_matches_the_torch_modules(edit):
    model = make_small_model(BatchNormDDPG, ImageObsEnv(), "CnnPolicy", policy_kwargs={"last_layer_bound": 1.0})
    images = np.random.default_rng(0).integers(256, size=(3, *model.observation_space.shape), dtype=np.uint8)
    model.predict(images)
    EDITS[edit](model.actor.features_extractor.cnn)
    assert can_fuse_cnn(model.actor) == (edit == "none")
    expected = model.actor.predict_scaled_actions(images, 3)
    for batch in (images, images.astype(np.float32)):
        np.testing.assert_allclose(model.policy.predict_scaled_actions(batch, 3), expected, atol=1e-5)
