"""Observation and reward scaling does not show in what the networks compute."""

import copy
import io
import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_dpg import LayerNormTD3
from sb3_dpg.common.observations import as_dict
from sb3_dpg.common.running_stats import COUNT, MEAN, VARIANCE, update_recent_stats
from sb3_dpg.deep.backends.torch import TorchBackend
from sb3_dpg.deep.networks import Actor, Critic
from tests.helpers import DEEP_CLASSES, DictObsEnv, ImageObsEnv, PointMassEnv, assert_same_weights, make_small_model
from tests.serialization.helpers import DATA_DIRECTORY, read_members, reload_model, replace_members, save_to_memory

parametrize_deep_algorithms = pytest.mark.parametrize("algorithm_class", DEEP_CLASSES)
pytestmark = pytest.mark.filterwarnings("ignore:.*no update")


class CustomExtractor(FlattenExtractor):
    def forward(self, observations):
        return observations.flip(1)


def transform_observations(function, shape=(2,), dtype=np.float32):
    space = spaces.Box(-np.inf, np.inf, shape, dtype)
    return gym.wrappers.TransformObservation(PointMassEnv(), lambda point: function(point.astype(dtype)), space)


def make_mixed_env():
    """Return an env whose standardized columns follow an image's features and a one-hot vector."""
    image_space, box = spaces.Box(0, 255, (1, 36, 36), np.uint8), spaces.Box(-np.inf, np.inf, (2,))
    space = spaces.Dict(a=image_space, b=spaces.Discrete(3), c=spaces.Box(-np.inf, np.inf, ()), d=box)
    return gym.wrappers.TransformObservation(
        PointMassEnv(scale=20),
        lambda point: {"a": np.full((1, 36, 36), point[0], np.uint8), "b": 1, "c": point[0], "d": point},
        space,
    )


def compute_outputs(model, batch):
    with torch.no_grad():
        return model.actor(batch.observations), *model.critic(batch.observations, batch.actions)


def get_stored_observations(model):
    return model.replay_buffer.sample_batch(np.random.default_rng(0), 50, 1.0).observations


def test_new_networks_receive_unscaled_observations():
    model, observations = make_small_model(LayerNormTD3), 100 * torch.randn(9, 2)
    torch.testing.assert_close(model.actor.extract_features(observations), observations, rtol=0, atol=0)
    np.testing.assert_allclose(model.predict(observations.numpy())[0], model.actor(observations).detach(), atol=1e-5)


@parametrize_deep_algorithms
@pytest.mark.parametrize(
    ("make_env", "policy_kwargs"),
    [
        (lambda: PointMassEnv(scale=20, reward_scale=30), {}),
        (lambda: PointMassEnv(scale=20), {"normalize_observations": True}),
        (lambda: transform_observations(lambda point: 1e3 + point / 2, dtype=np.float64), {}),
        (make_mixed_env, {}),
        (DictObsEnv, {}),
        (PointMassEnv, {"features_extractor_class": CustomExtractor, "normalize_observations": True}),
    ],
    ids=["Box", "standardized", "float64", "mixed", "Dict", "custom_extractor"],
)
def test_statistics_do_not_change_pretrained_networks(algorithm_class, make_env, policy_kwargs):
    model = make_small_model(algorithm_class, make_env(), learning_starts=100, policy_kwargs=policy_kwargs).learn(100)
    batch, optimizer = model.replay_buffer.sample(50), torch.optim.Adam(model.policy.parameters(), 1e-3)
    for _ in range(3):
        optimizer.zero_grad()
        outputs = model.actor(batch.observations), *model.critic(batch.observations, batch.actions)
        sum((output - 0.3).square().mean() for output in outputs).backward()
        optimizer.step()
    expected, buffer, model = compute_outputs(model, batch), model.replay_buffer, reload_model(model)
    model.replay_buffer = buffer
    model.train(0, 8)
    torch.testing.assert_close(compute_outputs(model, batch), expected, atol=2e-4, rtol=1e-3)
    assert model.policy.reward_stats.any() if algorithm_class is LayerNormTD3 else not model.policy.reward_stats.any()
    model.lr_schedule, model.qf_learning_rate = lambda _: 0.0, None
    model.train(5, 8)
    torch.testing.assert_close(compute_outputs(model, batch), expected, atol=2e-4, rtol=1e-3)


@parametrize_deep_algorithms
def test_cloned_actor_survives_first_updates(algorithm_class):
    model = make_small_model(algorithm_class, PointMassEnv(scale=3), learning_starts=200, batch_size=128).learn(200)
    observations = torch.tensor(model.replay_buffer.observations[:200, 0])
    expert_actions, optimizer = (9 - observations) / 6, torch.optim.Adam(model.actor.parameters(), 1e-2)
    for _ in range(300):
        optimizer.zero_grad()
        (model.actor(observations) - expert_actions).square().mean().backward()
        optimizer.step()
    model.train(4, 128)
    assert (model.actor(observations) - expert_actions).abs().mean() < 0.2 * expert_actions.std()


@parametrize_deep_algorithms
def test_transferred_actor_keeps_its_statistics(algorithm_class):
    expert = make_small_model(algorithm_class, PointMassEnv(scale=3)).learn(40)
    model, observations = make_small_model(algorithm_class, learning_rate=0.0), get_stored_observations(expert)
    model.actor.load_state_dict(expert.actor.state_dict())
    model = reload_model(model.learn(30), PointMassEnv()).learn(60)
    assert model._n_updates > 40
    np.testing.assert_array_equal(model.predict(observations)[0], expert.predict(observations)[0])


def reinitialize_layers(model):
    for module in model.policy.modules():
        if isinstance(module, torch.nn.Linear):
            module.reset_parameters()
            torch.nn.init.orthogonal_(module.weight)


@parametrize_deep_algorithms
def test_reinitialized_networks_are_standardized(algorithm_class):
    reinitialize_layers(model := make_small_model(algorithm_class, PointMassEnv(scale=20)))
    features = model.learn(60).actor.extract_features(torch.tensor(get_stored_observations(model)))
    assert (model.actor.heads[0].input_norm or torch.nn.Identity())(features).mean().abs() < 1


def test_changed_network_without_norm_layers_warns():
    reinitialize_layers(model := make_small_model(LayerNormTD3, policy_kwargs={"norm": None}))
    with pytest.warns(UserWarning, match="treated as pretrained"):
        model.learn(12)


def test_training_from_random_weights_is_independent_of_units():
    model, scaled_model = (
        make_small_model(LayerNormTD3, transform_observations(function), train_freq=20).learn(60)
        for function in (lambda point: point, lambda point: 1024 * point)
    )
    torch.testing.assert_close(list(model.policy.parameters()), list(scaled_model.policy.parameters()), rtol=0, atol=0)


@parametrize_deep_algorithms
@pytest.mark.parametrize("activation_fn", [torch.nn.ReLU, torch.nn.PReLU], ids=["fused", "autograd"])
def test_float64_offset_does_not_change_training(algorithm_class, activation_fn):
    policy_kwargs = {"activation_fn": activation_fn, "optimizer_kwargs": {"eps": 1e-3}, "last_layer_bound": 0.5}
    actions = []
    for offset in (1e3, 1e6):
        env = transform_observations(lambda point, offset=offset: offset + point / 100, dtype=np.float64)
        model = make_small_model(algorithm_class, env, learning_starts=60, policy_kwargs=policy_kwargs).learn(60)
        model.train(10, 16)
        observations = get_stored_observations(model)
        actions.append(model.predict(observations)[0])
        exported_actions = model.export_policy()(torch.tensor(observations))
        np.testing.assert_allclose(exported_actions, actions[-1], atol=1e-5)
        for loaded in (reload_model(model), Actor.load(save_to_memory(model.actor.save), "cpu")):
            np.testing.assert_allclose(loaded.predict(observations)[0], actions[-1], atol=1e-5)
    np.testing.assert_allclose(*actions, atol=1e-3)
    assert actions[0].std(0).min() > 0.02


def make_three_axis_env():
    return transform_observations(lambda point: 100 + np.resize(point, (2, 2, 2)), (2, 2, 2))


def test_every_box_but_an_image_is_standardized():
    model = make_small_model(LayerNormTD3, make_three_axis_env()).learn(60)
    assert model.actor.extract_features(torch.tensor(get_stored_observations(model))).mean().abs() < 1
    float_images = gym.wrappers.DtypeObservation(ImageObsEnv(), np.float32)
    for env in (ImageObsEnv(), float_images):
        assert not make_small_model(LayerNormTD3, env, "CnnPolicy").actor.preprocessor.columns


@pytest.mark.parametrize("is_dict", [False, True], ids=["Box", "Dict"])
def test_old_state_dict_keeps_its_columns(is_dict):
    env = make_three_axis_env()
    if is_dict:
        space = spaces.Dict(cube=env.observation_space, point=PointMassEnv().observation_space)
        env = gym.wrappers.TransformObservation(env, lambda cube: {"cube": cube, "point": cube[0, 0]}, space)
    model = make_small_model(LayerNormTD3, env)
    old_stats = {key: torch.ones(3, 2 * is_dict) for key in model.policy.state_dict() if key.endswith("running_stats")}
    model.policy.load_state_dict(model.policy.state_dict() | old_stats)
    model = reload_model(model, env).learn(20)
    observations = model.actor.preprocessor.as_tensors(get_stored_observations(model))
    for actor in (model.actor, Actor.load(save_to_memory(model.actor.save), "cpu")):
        assert list(actor.preprocessor.columns) == ["point"] * is_dict
        assert next(iter(as_dict(actor.preprocessor(observations)).values())).min() > 90


def test_constant_feature_and_reward_are_rescaled_after_load():
    env = gym.wrappers.TransformReward(transform_observations(lambda point: point * np.float32([0, 1])), lambda _: 0.0)
    model = reload_model(make_small_model(LayerNormTD3, env).learn(200), PointMassEnv(reward_scale=100))
    running_stats = model.actor.preprocessor.running_stats
    expected_frozen_column = running_stats[:, 1].clone()
    buffer = model.learn(150).replay_buffer
    assert torch.equal(running_stats[:, 1], expected_frozen_column)
    assert running_stats[VARIANCE, 0] == pytest.approx(buffer.observations[:150, 0, 0].var(), rel=0.5)
    assert 1 / 300 < model.critic.reward_scaler.scale < 1 / 50


def test_frozen_running_stats_update_only_columns_that_were_constant():
    rng, stats, history = np.random.default_rng(0), np.zeros((3, 4)), []
    tensor_stats = torch.tensor(stats)
    schedule = 2 * [(False, [1, 0, 0, 1])] + [(True, [1, 0, 0, 1])] + 3 * [(True, [1, 1, 0, 1])] + [(False, [1] * 4)]
    for step, (is_frozen, varies) in enumerate(schedule):
        history.append(1e6 + 0.1 * step * is_frozen + 0.01 * rng.normal(size=(30_000, 4)) * varies)
        update_recent_stats(stats, history[-1], is_frozen)
        TorchBackend.update_running_stats(None, tensor_stats, list(torch.tensor(history[-1]).split(2, 1)), is_frozen)
        np.testing.assert_allclose(tensor_stats[MEAN] - 1e6, stats[MEAN] - 1e6, atol=1e-7)
        np.testing.assert_allclose(tensor_stats, stats, rtol=1e-5)
        if step == 5:
            for column, batches in ((0, history[:2]), (1, history[3:])):
                values = np.concatenate(batches)[:, column] - 1e6
                assert stats[MEAN, column] - 1e6 == pytest.approx(values.mean(), abs=1e-7)
                assert stats[VARIANCE, column] == pytest.approx(values.var(), rel=1e-5)
            assert stats[COUNT].tolist() == [60_000, -90_000, -30_000, 60_000] and stats[VARIANCE, 2] == 0
    assert stats[COUNT].tolist() == [90_000, 100_000, 60_000, 90_000]


@pytest.mark.parametrize("reward_size", [1.0, 0.2, None])
def test_critic_returns_env_reward_units(reward_size):
    env = gym.wrappers.TransformReward(PointMassEnv(), lambda _: 3.0)
    model = make_small_model(LayerNormTD3, env, gamma=0.0, qf_learning_rate=0.01, tau=0.2, reward_size=reward_size)
    batch = model.learn(200).replay_buffer.sample(100)
    critics = model.critic, model.critic_target, reload_model(model).critic
    for critic in (*critics, Critic.load(save_to_memory(model.critic.save), "cpu")):
        for q_values in (*critic(*batch[:2]), critic.q1_forward(*batch[:2])):
            assert q_values.mean().item() == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("reward_size", [1.0, 4.0])
def test_old_model_file_gets_its_reward_scale(reward_size):
    path = DATA_DIRECTORY / "format2" / "LayerNormTD3.zip"
    data = json.loads(read_members(path)["data"]) | {"reward_size": reward_size}
    model = LayerNormTD3.load(replace_members(path, {"data": json.dumps(data)}), device="cpu")
    _, mean, variance = model.policy.reward_stats.flatten().tolist()
    assert model.critic.reward_scaler.scale.item() == pytest.approx(reward_size / (mean**2 + variance) ** 0.5)


@parametrize_deep_algorithms
@pytest.mark.parametrize("n_steps", [5, 15], ids=["before_first_update", "after_first_update"])
def test_pretrained_model_resumes_exactly(algorithm_class, n_steps):
    models = []
    for _ in range(2):
        model = make_small_model(algorithm_class)
        model.actor.mu[0].blocks[0][1].weight.data[0] = 2
        models.append(model.learn(n_steps))
    buffer, env = copy.deepcopy(models[1].replay_buffer), models[1].env
    models[1].save(file := io.BytesIO())
    models[1] = algorithm_class.load(file, env, "cpu", force_reset=False)
    models[1].replay_buffer = buffer
    assert_same_weights(*(model.learn(20, reset_num_timesteps=False) for model in models))
    assert models[1]._is_pretrained
