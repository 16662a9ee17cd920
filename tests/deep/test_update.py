"""The deep update on each CPU back end, against a reference implementation with autograd and torch's optimizers."""

import copy
import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from sb3_dpg import BatchNormDDPG, LayerNormTD3
from sb3_dpg.common.observations import as_dict
from sb3_dpg.deep import ddpg
from sb3_dpg.deep.backends.hybrid import HybridBackend
from sb3_dpg.deep.cpu import config, eligibility
from sb3_dpg.deep.torch_layers import BatchNorm
from sb3_dpg.deep.update import ActorCriticUpdate
from tests.helpers import DictObsEnv, ImageObsEnv, PointMassEnv, clone_state_dict, make_small_model

BATCH_SIZE, ACTOR_LR, CRITIC_LR = 19, 2e-3, 3e-3
HUBER_DELTA, MAX_NEXT_Q = 0.5, 0.1
N_STATS_WARMUP_UPDATES = 4

# Each value is (algorithm_class, kwargs, policy_kwargs).
CASES = {
    "paper": (BatchNormDDPG, {}, {}),
    "batch targets, all L2": (BatchNormDDPG, {"target_statistics": "batch", "decoupled_weight_decay": False}, {}),
    "running targets, hidden L2": (
        BatchNormDDPG,
        {"target_statistics": "running", "l2_scope": "hidden_weights", "decoupled_weight_decay": False},
        {},
    ),
    "Polyak statistics, decoupled": (
        BatchNormDDPG,
        {"target_statistics": "polyak", "decoupled_weight_decay": True, "critic_l2": 0.5, "policy_delay": 2},
        {"batch_norm_momentum": 0.3},
    ),
    "running dQ/da, unnormalized L2": (
        BatchNormDDPG,
        {"dq_da_statistics": "running", "l2_scope": "unnormalized_weights", "decoupled_weight_decay": False},
        {},
    ),
    "decoupled weights, RMSprop in torch": (
        BatchNormDDPG,
        {"decoupled_weight_decay": True, "critic_l2": 0.5, "l2_scope": "weights"},
        {"optimizer_class": torch.optim.RMSprop},
    ),
    "no targets": (BatchNormDDPG, {"target_networks": False}, {}),
    "no batch norm": (BatchNormDDPG, {"batch_norm": False}, {"activation_fn": nn.Tanh}),
    "twin DDPG, one layer": (BatchNormDDPG, {"policy_delay": 2, "l2_scope": "all"}, {"n_critics": 2, "net_arch": [9]}),
    "td3": (LayerNormTD3, {"saturation_penalty": 0.1, "target_noise_clip": 0.1}, {}),
    "td3, deep": (
        LayerNormTD3,
        {"policy_delay": 3},
        {"net_arch": {"pi": [], "qf": [7, 9, 5]}, "activation_fn": nn.ELU, "n_critics": 3},
    ),
    "paper, wide": (BatchNormDDPG, {}, {"net_arch": [131, 170]}),
    "td3, wide": (LayerNormTD3, {}, {"net_arch": [170, 131, 128]}),
    "td3, wide Tanh": (LayerNormTD3, {}, {"net_arch": [131, 170], "activation_fn": nn.Tanh}),
    "pixels": (BatchNormDDPG, {"env": ImageObsEnv, "policy": "CnnPolicy", "batch_norm": False}, {}),
    # With some seeds, rounding switches one of the convolutions' ReLUs on in the model and off in the reference.
    "pixels, batch norm": (BatchNormDDPG, {"env": ImageObsEnv, "policy": "CnnPolicy", "seed": 4}, {}),
    "pixels, unnormalized decay": (
        BatchNormDDPG,
        {"env": ImageObsEnv, "policy": "CnnPolicy", "l2_scope": "unnormalized_weights", "critic_l2": 0.5, "seed": 2},
        {},
    ),
    "pixels, twins": (LayerNormTD3, {"env": ImageObsEnv, "policy": "CnnPolicy"}, {"share_features_extractor": False}),
    "td3, Dict": (LayerNormTD3, {"env": DictObsEnv}, {}),
    "AdamW": (
        LayerNormTD3,
        {},
        {"optimizer_class": torch.optim.AdamW, "optimizer_kwargs": {"weight_decay": 0.5, "betas": (0.5, 0.9)}},
    ),
    "SiLU": (BatchNormDDPG, {}, {"activation_fn": nn.SiLU}),
    "in-place LeakyReLU": (LayerNormTD3, {}, {"activation_fn": functools.partial(nn.LeakyReLU, 0.2, True)}),
    "PReLU, in torch": (LayerNormTD3, {}, {"activation_fn": nn.PReLU}),
    "AMSGrad, in torch": (BatchNormDDPG, {"decoupled_weight_decay": False}, {"optimizer_kwargs": {"amsgrad": True}}),
    "Adam's decay": (LayerNormTD3, {}, {"optimizer_kwargs": {"weight_decay": 0.5}}),
}


def as_tensors(observations):
    tensors = {key: torch.as_tensor(array) for key, array in as_dict(observations).items()}
    return tensors.get(None, tensors)


def set_norm_mode(network, use_batch_stats, update_running_stats=False):
    for module in network.train(use_batch_stats).modules():
        module.update_running_stats = update_running_stats
    return network


def copy_with_batch_stats(critic, obs, actions):
    """Return a copy of `critic`, in evaluation mode, whose running statistics are those of one batch."""

    def set_running_stats(module, args):
        module.running_mean, module.running_var = args[0].mean(0), args[0].var(0, correction=0)

    def clip_inputs(module, args):
        std, limit = (module.running_var + 1e-5).sqrt(), (BATCH_SIZE - 1) ** 0.5
        z_scores = (args[0] - module.running_mean) / std
        return args[0].where(z_scores.abs() < limit, module.running_mean + std * limit * z_scores.sign())

    critic = copy.deepcopy(critic)
    norms = [module for module in critic.modules() if isinstance(module, BatchNorm) and not module.is_frozen]
    hooks = [norm.register_forward_pre_hook(set_running_stats) for norm in norms]
    critic(obs, actions)
    for norm, hook in zip(norms, hooks, strict=True):
        hook.remove()
        norm.register_forward_pre_hook(clip_inputs)
    return critic


class ReferenceUpdate:
    """The update of `model`, applied to a copy of its policy."""

    def __init__(self, model):
        self.model, self.policy, self.n_updates = model, copy.deepcopy(model.policy), 0
        self.has_targets = getattr(model, "target_networks", True)
        self.actor_optimizer, self.critic_optimizer = (
            self.policy.optimizer_class(network.parameters(), lr, **self.policy.optimizer_kwargs)
            for network, lr in ((self.policy.actor, ACTOR_LR), (self.policy.critic, CRITIC_LR))
        )

    @property
    def reward_scale(self):
        """The factor from the env's reward units, in which the critic returns Q, to those of the loss."""
        return self.policy.critic.reward_scaler.scale.item()

    def __call__(self, batch, target_noise):
        self.n_updates += 1
        obs, is_actor_step = as_tensors(batch.observations), self.n_updates % self.model.policy_delay == 0
        td_target = self.compute_td_target(batch, target_noise)
        mean_abs_td_error = self.update_critic(obs, torch.as_tensor(batch.actions), td_target)
        if is_actor_step:
            self.update_actor(obs, mean_abs_td_error)
        self.update_targets(self.model.tau * is_actor_step if self.has_targets else 1)

    @torch.no_grad()
    def compute_td_target(self, batch, target_noise):
        model, policy, next_obs = self.model, self.policy, as_tensors(batch.next_observations)
        use_batch_stats = self.n_updates == 1 or getattr(model, "target_statistics", None) == "batch"
        networks = (policy.actor_target, policy.critic_target) if self.has_targets else (policy.actor, policy.critic)
        actor, critic = (set_norm_mode(network, use_batch_stats) for network in networks)
        next_actions = actor(next_obs) + target_noise.clamp(-model.target_noise_clip, model.target_noise_clip)
        if getattr(model, "target_statistics", None) == "observations" and not use_batch_stats:
            critic = copy_with_batch_stats(critic, as_tensors(batch.observations), torch.as_tensor(batch.actions))
        next_value = self.compute_next_value(
            self.reward_scale * torch.cat(critic(next_obs, next_actions.clamp(-1, 1)), 1)
        )
        return (torch.as_tensor(batch.rewards) + torch.as_tensor(batch.discounts) * next_value)[:, None]

    def compute_next_value(self, next_q_values):
        return torch.lerp(next_q_values.mean(1), next_q_values.min(1).values, self.model.pessimism)

    def compute_critic_loss(self, q_values, td_target):
        return nn.functional.mse_loss(q_values, td_target)

    def list_decayed_parameters(self):
        params = dict(self.policy.critic.named_parameters())
        weights = [name for name, param in params.items() if param.ndim > 1]
        # A dense layer that batch norm follows has no bias, and the input norm follows the extractor.
        biased_weights = [name for name in weights if "blocks" in name and name.replace("weight", "bias") in params]
        names = {
            None: [],
            "all": params,
            "weights": weights,
            "hidden_weights": [name for name in weights if "blocks.2" not in name],
            "unnormalized_weights": biased_weights if self.policy.norm == "batch" else weights,
        }
        return [params[name] for name in names[getattr(self.model, "l2_scope", None)]]

    def update_critic(self, obs, actions, td_target):
        """Take one optimizer step, and return the mean absolute TD error before it."""
        all_q_values = set_norm_mode(self.policy.critic, True, update_running_stats=True)(obs, actions)
        all_q_values = [self.reward_scale * q_values for q_values in all_q_values]
        loss = sum(self.compute_critic_loss(q_values, td_target) for q_values in all_q_values)
        is_decoupled = getattr(self.model, "decoupled_weight_decay", False)
        for param in () if is_decoupled else self.list_decayed_parameters():
            loss = loss + 0.5 * self.model.critic_l2 * param.square().sum()
        self.critic_optimizer.zero_grad()
        loss.backward()
        for param in self.list_decayed_parameters() if is_decoupled else ():
            param.data -= CRITIC_LR * self.model.critic_l2 * param.data
        self.critic_optimizer.step()
        return (torch.cat(all_q_values, 1) - td_target).abs().mean().item()

    def update_actor(self, obs, mean_abs_td_error):
        actor = set_norm_mode(self.policy.actor, True, update_running_stats=True)
        logits = actor.mu[0](actor.extract_features(obs))
        penalty = self.model.saturation_penalty * mean_abs_td_error * logits.square().sum(1).mean()
        critic = set_norm_mode(self.policy.critic, getattr(self.model, "dq_da_statistics", "batch") == "batch")
        loss = penalty - self.reward_scale * critic.q1_forward(obs, logits.tanh()).mean()
        self.actor_optimizer.zero_grad()
        loss.backward()
        self.actor_optimizer.step()

    def update_targets(self, tau):
        policy = self.policy
        is_polyak = getattr(self.model, "target_statistics", None) in ("polyak", "observations")
        stats_tau = tau if is_polyak and self.n_updates > N_STATS_WARMUP_UPDATES else 1
        for network, target in ((policy.actor, policy.actor_target), (policy.critic, policy.critic_target)):
            for param, target_param in zip(network.parameters(), target.parameters(), strict=True):
                target_param.data = tau * param.data + (1 - tau) * target_param.data
            for (name, buffer), target_buffer in zip(network.named_buffers(), target.buffers(), strict=True):
                weight = stats_tau if name.endswith(("running_mean", "running_var")) else 1
                target_buffer.copy_(weight * buffer + (1 - weight) * target_buffer)


@pytest.fixture(params=["fused", "hybrid", "autograd"])
def backend_name(request, monkeypatch):
    """Disable the back ends that are faster than the named one."""
    monkeypatch.setattr(ddpg, "_N_STATS_WARMUP_UPDATES", N_STATS_WARMUP_UPDATES)
    if request.param != "fused":
        monkeypatch.setattr(eligibility, "can_fuse_policy", lambda policy: False)
    if request.param == "autograd":
        monkeypatch.setattr(eligibility, "has_fusable_mlps", lambda policy: False)
    return request.param


def make_model_with_data(algorithm_class, kwargs, policy_kwargs):
    """Return a model that has collected 100 transitions and has made no update."""
    defaults = {"learning_rate": ACTOR_LR, "qf_learning_rate": CRITIC_LR, "batch_size": BATCH_SIZE}
    kwargs = defaults | ({"tau": 0.1} if kwargs.get("target_networks", True) else {}) | kwargs
    # A large eps keeps Adam from amplifying the rounding error in gradients that are analytically zero.
    optimizer_kwargs = policy_kwargs.get("optimizer_kwargs", {}) | {"eps": 1e-3}
    policy_kwargs = policy_kwargs | {"optimizer_kwargs": optimizer_kwargs, "last_layer_bound": 0.5}
    env = kwargs.pop("env", PointMassEnv)()
    model = make_small_model(algorithm_class, env, learning_starts=100, policy_kwargs=policy_kwargs, **kwargs)
    with pytest.warns(UserWarning, match="learning_starts"):
        return model.learn(100)


def assert_updates_match(model, reference):
    """Run 12 updates of `model` and of `reference` on the same batches, compare them, and return the back end."""
    backends, noise_rng, sample_target_noise = [], np.random.default_rng(), model._sample_target_noise

    def copy_rng_and_sample_noise(batch_size):
        noise_rng.bit_generator.state = model._rng.bit_generator.state
        return sample_target_noise(batch_size)

    class MirroredUpdate(model.update_class):
        def preprocess_batch(self, inputs):
            batch = super().preprocess_batch(inputs)
            backends.append(self.backend)
            suffixes = ("running_stats", "reward_stats", "stats_buffer_size", "reward_scaler.scale")
            stats = {name: tensor for name, tensor in clone_state_dict(model).items() if name.endswith(suffixes)}
            reference.policy.load_state_dict(stats, strict=False)
            # Redrawing the noise, instead of reading `inputs.target_noise`, also tests its scale and clipping.
            target_noise = model.target_policy_noise * noise_rng.standard_normal((2, BATCH_SIZE), np.float32)
            reference(batch, torch.tensor(target_noise.T))
            return batch

    initial_state = clone_state_dict(model)
    model.update_class, model._sample_target_noise = MirroredUpdate, copy_rng_and_sample_noise
    model.train(12, BATCH_SIZE)

    final_state = clone_state_dict(model)
    torch.testing.assert_close(final_state, dict(reference.policy.state_dict()), atol=2e-5, rtol=1e-4)
    # Adam's moments are averages of the gradients, so this compares the gradients.
    for network, optimizer in ((model.actor, reference.actor_optimizer), (model.critic, reference.critic_optimizer)):
        actual, expected = network.optimizer.state_dict()["state"], optimizer.state_dict()["state"]
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-3)
    # The weights that change most slowly have changed by far more than the tolerance.
    names = [name for name in final_state if "actor_target.mu" in name and "weight" in name]
    assert max((final_state[name] - initial_state[name]).abs().max() for name in names) > 1e-3
    return backends[0]


@pytest.mark.parametrize("case", CASES)
def test_updates_match_reference(case, backend_name):
    model = make_model_with_data(*CASES[case])
    backend = assert_updates_match(model, ReferenceUpdate(model))
    assert isinstance(backend, HybridBackend) == (backend_name != "fused" or "pixels" in case or "torch" in case)


def test_feature_that_is_constant_in_observations_does_not_inflate_td_targets(backend_name):
    losses = []
    for value in (1.0, 1000.0):
        model = make_model_with_data(*CASES["paper"])
        model.replay_buffer.observations[..., 0] = model.replay_buffer.next_observations[..., 0] = 0
        model.train(1, BATCH_SIZE)
        model.replay_buffer.next_observations[..., 0] = value
        model.actor_target.heads[0].blocks[0][0].weight.data[:, 0] = 0
        model.train(1, BATCH_SIZE)
        losses.append(model.logger.name_to_value["train/critic_loss"])
    assert losses[0] == losses[1] < 100


class EagerUpdate(ActorCriticUpdate):
    """The default update. Any override keeps the back end from capturing it."""

    def compute_td_target(self, batch, next_q_values):
        return super().compute_td_target(batch, next_q_values)


@pytest.mark.parametrize("case", [case for case in CASES if "pixels" not in case and "torch" not in case])
def test_captured_update_matches_eager_update(case, monkeypatch):
    monkeypatch.setattr(ddpg, "_N_STATS_WARMUP_UPDATES", N_STATS_WARMUP_UPDATES)
    captured, eager = models = [make_model_with_data(*CASES[case]) for _ in range(2)]
    eager.update_class = EagerUpdate
    for model in models:
        model.train(6, BATCH_SIZE)
        model.tau, model.pessimism = 0.3, 0.5
        model.train(6, BATCH_SIZE)
    torch.testing.assert_close(clone_state_dict(captured), clone_state_dict(eager), atol=2e-5, rtol=1e-4)
    assert captured.logger.name_to_value == pytest.approx(eager.logger.name_to_value, rel=1e-3)
    assert [all(model._backend_cache.backend._graphs._graphs.values()) for model in models] == [True, False]


def test_captured_update_follows_later_edits(monkeypatch):
    model = make_small_model(LayerNormTD3).learn(14)
    model.policy.normalize_observations, stats = False, model.actor.preprocessor.running_stats.clone()
    model.train(2, 8)
    assert torch.equal(model.actor.preprocessor.running_stats, stats)
    monkeypatch.setattr(ActorCriticUpdate, "compute_critic_loss", lambda _, td_errors: (7.0, td_errors))
    model.train(2, 8)
    assert model.logger.name_to_value["train/critic_loss"] == 7


def test_update_class_may_set_learning_rate_and_pass_new_arrays():
    class NoisyUpdate(ActorCriticUpdate):
        def compute_td_target(self, batch, next_q_values):
            self.backend.policy.critic.optimizer.param_groups[0]["lr"] = 0.0
            self.backend.networks.actor_target.forward(batch.observations + 1, None, self.config.target_mode)
            return super().compute_td_target(batch, next_q_values)

    model = make_model_with_data(LayerNormTD3, {}, {})
    model.update_class, initial_params = NoisyUpdate, nn.utils.parameters_to_vector(model.critic.parameters())
    model.train(5, BATCH_SIZE)
    assert torch.equal(nn.utils.parameters_to_vector(model.critic.parameters()), initial_params)
    assert len(model._backend_cache.backend.networks.actor_target._heads._graphs) == 1


class HuberUpdate(ActorCriticUpdate):
    def compute_critic_loss(self, td_errors):
        clipped_errors = td_errors.clip(-HUBER_DELTA, HUBER_DELTA)
        loss = (clipped_errors * (td_errors - clipped_errors / 2)).sum() / len(td_errors)
        return loss, clipped_errors / len(td_errors)


class HuberReference(ReferenceUpdate):
    def compute_critic_loss(self, q_values, td_target):
        return nn.functional.huber_loss(q_values, td_target, delta=HUBER_DELTA)


class ClippedTargetUpdate(ActorCriticUpdate):
    def compute_td_target(self, batch, next_q_values):
        return super().compute_td_target(batch, next_q_values.clip(-MAX_NEXT_Q, MAX_NEXT_Q))


class ClippedTargetReference(ReferenceUpdate):
    def compute_next_value(self, next_q_values):
        return super().compute_next_value(next_q_values.clamp(-MAX_NEXT_Q, MAX_NEXT_Q))


@pytest.mark.parametrize(
    ("update_class", "reference_class"),
    [(HuberUpdate, HuberReference), (ClippedTargetUpdate, ClippedTargetReference)],
)
def test_update_class_overrides_equation(update_class, reference_class, backend_name):
    model, default_model = (make_model_with_data(LayerNormTD3, {}, {}) for _ in range(2))
    model.update_class = update_class
    assert_updates_match(model, reference_class(model))

    default_model.train(12, BATCH_SIZE)
    params, default_params = (nn.utils.parameters_to_vector(x.critic.parameters()) for x in (model, default_model))
    assert (params - default_params).abs().max() > 1e-3


def test_learn_logs_loss_of_update_class():
    expected_losses = []

    class RecordingUpdate(HuberUpdate):
        def compute_critic_loss(self, td_errors):
            errors = torch.tensor(td_errors)
            losses = nn.functional.huber_loss(errors, torch.zeros_like(errors), "none", HUBER_DELTA)
            expected_losses.append(losses.mean(0).sum().item())
            return super().compute_critic_loss(td_errors)

    class HuberTD3(LayerNormTD3):
        update_class = RecordingUpdate

    model = HuberTD3("MlpPolicy", PointMassEnv(), learning_starts=10, buffer_size=20, seed=0, device="cpu")
    model.learn(15, log_interval=None)
    assert len(expected_losses) == 5
    assert model.logger.name_to_value["train/critic_loss"] == pytest.approx(expected_losses[-1], rel=1e-5)


@pytest.mark.parametrize("momentum", [0.01, 0.25])
def test_batch_norm_matches_torch_with_cumulative_then_exponential_average(momentum):
    model = make_small_model(BatchNormDDPG, policy_kwargs={"net_arch": [3, 3], "batch_norm_momentum": momentum})
    norm, torch_norm, generator = (
        model.critic.heads[0].blocks[0][1],
        nn.BatchNorm1d(3),
        torch.Generator().manual_seed(0),
    )
    norm.train()
    for batch_index in range(130):
        torch_norm.momentum = None if batch_index < 1 / momentum else momentum
        batch = 5 + 3 * torch.randn(8, 3, generator=generator)
        torch.testing.assert_close(norm(batch), torch_norm(batch))
    torch.testing.assert_close(norm.eval()(batch), torch_norm.eval()(batch))


def test_running_stats_change_once_per_update_and_never_in_predict():
    model = make_small_model(BatchNormDDPG).learn(30)
    state = clone_state_dict(model)
    model.policy.set_training_mode(True)
    single_action, batch_actions = model.predict(np.ones(2))[0], model.predict(np.array([[1, 1], [9, 9]]))[0]
    np.testing.assert_allclose(single_action, batch_actions[0], atol=1e-6)
    torch.testing.assert_close(clone_state_dict(model), state, rtol=0, atol=0)
    assert {float(tensor) for name, tensor in state.items() if name.endswith("num_batches_tracked")} == {20}


def test_ddpg_defaults_match_paper():
    def get_module_types(mlp):
        return [[type(module) for module in block] for block in mlp.blocks]

    model = BatchNormDDPG("MlpPolicy", "HalfCheetah-v5", seed=0)
    assert (model.learning_rate, model.qf_learning_rate, model.critic_l2) == (1e-4, 1e-3, 1e-2)
    assert (model.gamma, model.tau, model.buffer_size, model.batch_size) == (0.99, 0.001, 10**6, 64)
    actor, (critic,) = model.actor.heads[0], model.critic.heads
    assert get_module_types(actor) == [[nn.Linear, BatchNorm, nn.ReLU], [nn.Linear, BatchNorm, nn.ReLU], [nn.Linear]]
    assert get_module_types(critic) == [[nn.Linear, BatchNorm, nn.ReLU], [nn.Linear, nn.ReLU], [nn.Linear]]
    assert [tuple(block[0].weight.shape) for block in critic.blocks] == [(400, 17), (300, 406), (1, 300)]
    for mlp in (actor, critic):
        assert isinstance(mlp.input_norm, BatchNorm)
        init_bounds = (17**-0.5, mlp.blocks[1][0].in_features ** -0.5, 3e-3)
        for block, bound in zip(mlp.blocks, init_bounds, strict=True):
            assert 0.97 * bound < block[0].weight.abs().max() <= bound
        assert mlp.blocks[-1][0].bias.abs().max() <= 3e-3


def test_default_weight_decay_matches_adamw():
    adamw = {"optimizer_class": torch.optim.AdamW, "optimizer_kwargs": {"weight_decay": 0.0, "amsgrad": True}}
    model = make_model_with_data(BatchNormDDPG, {"critic_l2": 0.5}, {"optimizer_kwargs": {"amsgrad": True}})
    reference = make_model_with_data(BatchNormDDPG, {"critic_l2": 0.0}, adamw)
    reference.critic.optimizer.param_groups[0]["weight_decay"] = 0.5
    for trained in (model, reference):
        trained.train(12, BATCH_SIZE)
    torch.testing.assert_close(clone_state_dict(model), clone_state_dict(reference))


def test_ddpg_cnn_defaults_match_paper():
    env = ImageObsEnv()
    env.observation_space = spaces.Box(0, 255, (9, 64, 64), np.uint8)
    model = BatchNormDDPG("CnnPolicy", env, buffer_size=10)
    assert model.batch_size == 16
    assert [module.out_channels for module in model.actor.modules() if isinstance(module, nn.Conv2d)] == [32, 32, 32]
    assert sum(param.numel() for param in model.actor.parameters()) == pytest.approx(430_000, rel=0.1)
    assert model.critic.heads[0].blocks[0][0].in_features == model.critic.features_extractor.features_dim + 2
    assert 2e-4 < model.actor.heads[0].blocks[-1][0].weight.abs().max() <= 3e-4


@pytest.mark.parametrize(
    ("kwargs", "expected_std", "expected_autocorrelation"),
    [({}, 0.38, 0.85), ({"ou_theta": 1.0, "ou_sigma": 0.3, "ou_dt": 0.5}, 0.245, 0.5)],
)
def test_ou_noise_std_and_autocorrelation(kwargs, expected_std, expected_autocorrelation):
    model, noise, samples = make_small_model(BatchNormDDPG, **kwargs), np.zeros((50, 2)), []
    for _ in range(1000):
        model._advance_noise(noise)
        samples.append(noise.ravel().copy())
    samples = np.array(samples[50:])  # discards the burn-in
    assert samples.std() == pytest.approx(expected_std, rel=0.03)
    assert (samples[1:] * samples[:-1]).mean() / samples.var() == pytest.approx(expected_autocorrelation, abs=0.02)


def test_ou_noise_is_reset_at_episode_start():
    env = PointMassEnv(length=2)
    make_small_model(BatchNormDDPG, env, learning_starts=0, gradient_steps=0, ou_theta=0.0, ou_sigma=0.05).learn(2000)
    np.testing.assert_allclose(np.reshape(env.actions, (-1, 2, 2)).std(axis=(0, 2)), [0.05, 0.05 * 2**0.5], rtol=0.06)


@pytest.mark.skipif(not config.has_bfloat16(torch.device("cpu")), reason="requires a CPU with bfloat16 matmul")
@pytest.mark.parametrize("activation_fn", [nn.Tanh, nn.PReLU], ids=["fused", "autograd"])
def test_bfloat16_gradients_are_close_to_float32(activation_fn):
    gradients = []
    for bfloat16 in (False, True):
        policy_kwargs = {"net_arch": [256, 256], "activation_fn": activation_fn}
        model = make_small_model(LayerNormTD3, batch_size=64, policy_kwargs=policy_kwargs, bfloat16=bfloat16).learn(11)
        gradients.append(torch.cat([state["exp_avg"].ravel() for state in model.critic.optimizer.state.values()]))
    assert 0 < (gradients[0] - gradients[1]).norm() < 0.05 * gradients[0].norm()
