"""`AutogradUpdate` against the built-in update, and against plain torch for overridden losses."""

import copy

import pytest
import torch

from sb3_dpg import BatchNormDDPG, DivergenceError, LayerNormTD3
from sb3_dpg.buffers.sampling import ReplayBatch
from sb3_dpg.deep.autograd_update import AutogradUpdate
from tests.helpers import (
    DictObsEnv,
    ImageObsEnv,
    PointMassEnv,
    assert_finite,
    assert_same_weights,
    clone_state_dict,
    collect_random_dataset,
    make_small_model,
)


def make_model(update_class, algorithm_class=LayerNormTD3, *args, **kwargs):
    model = make_small_model(algorithm_class, *args, **kwargs)
    model.update_class = update_class
    return model


@pytest.mark.parametrize(
    ("algorithm_class", "env_class", "policy", "is_pretrained"),
    [
        (LayerNormTD3, PointMassEnv, "MlpPolicy", False),
        (LayerNormTD3, DictObsEnv, "MultiInputPolicy", True),
        (LayerNormTD3, ImageObsEnv, "CnnPolicy", False),
        (BatchNormDDPG, PointMassEnv, "MlpPolicy", True),
    ],
)
def test_defaults_equal_the_builtin_update(algorithm_class, env_class, policy, is_pretrained, monkeypatch):
    dataset, state_dicts = collect_random_dataset(env_class(), 40), []
    for update_class in (AutogradUpdate, algorithm_class.update_class):
        # A large eps keeps Adam from amplifying rounding, and makes its steps depend on the gradient's scale.
        kwargs = {
            "learning_rate": 0.01,
            "policy_kwargs": {"optimizer_kwargs": {"eps": 0.1}, "share_features_extractor": False},
        }
        model = make_model(update_class, algorithm_class, env_class(), policy, **kwargs)
        monkeypatch.setattr(type(model._get_backend(8)), "uses_torch_rng", False)  # so that both draw the same samples
        model.pretrain(dataset, 2 * is_pretrained)
        model.train(4, 8)
        state_dicts.append(clone_state_dict(model))
    torch.testing.assert_close(*state_dicts, atol=2e-5, rtol=1e-4)


def test_overridden_losses_have_the_gradients_of_plain_torch():
    class Update(AutogradUpdate):
        def compute_td_target(self, batch):
            return 2 * batch.rewards

        def compute_critic_loss(self, batch, q_values, td_target):
            policy_q_values = self.critic(batch.observations, self.actor(batch.observations))
            return (q_values - td_target).abs().mean() + policy_q_values.mean()

        def compute_actor_loss(self, batch, actions):
            smoothness_loss = (actions - self.actor(batch.next_observations)).square().mean()
            return super().compute_actor_loss(batch, actions) + 3 * smoothness_loss

    model = make_small_model(LayerNormTD3, learning_rate=0, policy_delay=1, reward_size=None, saturation_penalty=0)
    model.learn(20).update_class = Update
    obs, actions, rewards, next_obs, _ = ReplayBatch(
        *map(torch.as_tensor, model._sample_batch(8, copy.deepcopy(model._rng)))
    )
    model.train(1, 8)
    actor, critic = model.actor, model.critic
    critic_loss = (torch.cat(critic(obs, actions), 1) - 2 * rewards[:, None]).abs().mean()
    critic_loss += torch.cat(critic(obs, actor(obs)), 1).mean()
    actor_loss = 3 * (actor(obs) - actor(next_obs)).square().mean() - critic(obs, actor(obs))[0].mean()
    for network, loss in ((critic, critic_loss), (actor, actor_loss)):
        params = list(network.parameters())
        torch.testing.assert_close([param.grad for param in params], list(torch.autograd.grad(loss, params)))
        assert model.logger.name_to_value[f"train/{network.name}_loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_random_loss_follows_the_seed():
    class Update(AutogradUpdate):
        def compute_td_target(self, batch):
            return super().compute_td_target(batch) + torch.randn_like(batch.rewards)

    assert_same_weights(make_model(Update).learn(13), make_model(Update).learn(13))


def test_invalid_results_raise():
    class ColumnTarget(AutogradUpdate):
        def compute_td_target(self, batch):
            return batch.rewards[:, None]

    class NanLoss(AutogradUpdate):
        def compute_actor_loss(self, batch, actions):
            return (actions - 2).sqrt().mean()

    with pytest.raises(ValueError, match=r"compute_td_target must return shape \(8,\), got shape \(8, 1\)"):
        make_model(ColumnTarget).learn(12)
    with pytest.raises(DivergenceError, match="actor diverged"):
        (model := make_model(NanLoss)).learn(12)
    assert_finite(model)
