"""`pretrain`, and the `learn` calls after it."""

import copy
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dpg import COPDAC, COPDACGQ, BatchNormDDPG, LayerNormTD3
from sb3_dpg.buffers.sampling import ReplayBatch
from sb3_dpg.deep.update import ActorCriticUpdate
from tests.helpers import (
    DEEP_CLASSES,
    DictObsEnv,
    PointMassEnv,
    StepCallback,
    assert_same_weights,
    collect_random_dataset,
    make_point_mass_vec_env,
    make_replay_copdac,
    make_small_model,
)
from tests.serialization.helpers import reload_model, save_to_memory

parametrize_classes = pytest.mark.parametrize("algorithm_class", [LayerNormTD3, BatchNormDDPG, COPDAC, COPDACGQ])
STATES = np.linspace(290, 310, 21)[:, None]


class HeaterEnv(gym.Env):
    """One-step episodes in engineering units. The reward rises with the action, and the controller ignores that."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(0, 100, (1,))

    def __init__(self):
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([300]), {}

    def step(self, action):
        self.actions.append(action[0])
        return np.float32([300]), float(action[0] - 50), True, False, {}


def compute_controller_actions(observations):
    return 50 + 2 * (300 - observations)


def make_heater_dataset(reward_scale=1.0):
    """The action noise has a standard deviation of 5, which is 0.1 in normalized units."""
    rng = np.random.default_rng(0)
    observations = rng.uniform(289, 311, (1500, 1))
    actions = compute_controller_actions(observations) + rng.normal(0, 5, observations.shape)
    rewards, terminals = reward_scale * (actions - compute_controller_actions(observations)), np.ones(1500)
    transitions = {"observations": observations, "actions": actions, "next_observations": observations}
    return transitions | {"rewards": rewards, "terminals": terminals}


def make_heater_model(algorithm_class, env=None):
    if algorithm_class in DEEP_CLASSES:
        return make_small_model(algorithm_class, env or HeaterEnv(), learning_rate=1e-3, batch_size=128)
    return make_small_model(algorithm_class, env or HeaterEnv(), policy_kwargs={"features": "raw"})


@pytest.mark.parametrize(
    ("algorithm_class", "bc_weight", "reward_scale"),
    [(LayerNormTD3, 2, 1e3), (BatchNormDDPG, 5, -0.1), (COPDAC, 2, 1e3), (COPDACGQ, 5, -0.1)],
)
def test_policy_departs_from_controller_by_noise_over_bc_weight(algorithm_class, bc_weight, reward_scale):
    model = make_heater_model(algorithm_class).pretrain(make_heater_dataset(reward_scale), 800, bc_weight=bc_weight)
    # The deep family measures the noise around the current policy, so it includes the departure itself.
    expected = 5 / np.sqrt(bc_weight**2 - (algorithm_class in DEEP_CLASSES)) * np.sign(reward_scale)
    assert np.mean(model.predict(STATES)[0] - compute_controller_actions(STATES)) == pytest.approx(expected, abs=0.7)


@pytest.mark.parametrize("algorithm_class", [LayerNormTD3, COPDAC])
def test_learn_explores_near_the_policy_until_the_constraint_decays(algorithm_class):
    model = make_heater_model(algorithm_class, env := HeaterEnv())
    model.pretrain(make_heater_dataset(), 400, half_life=1e9)
    n_updates = model._n_updates
    model.learn(150)
    assert model._n_updates == n_updates + 150
    assert np.mean(env.actions) == pytest.approx(52.7, abs=2.5)
    assert np.std(env.actions) == pytest.approx(7.5 if algorithm_class is LayerNormTD3 else 10, rel=0.2)

    model.pretrain(make_heater_dataset(), 200, half_life=40)
    for _ in range(14):  # each call resets num_timesteps
        model.learn(50)
    assert model.predict([300.0])[0][0] > 90
    assert model._get_decayed_behavior_std() == np.inf


@pytest.mark.parametrize("is_online", [False, True])
def test_deep_gradients_match_autograd_of_the_documented_losses(is_online):
    model = make_small_model(LayerNormTD3, gamma=0, policy_delay=1, reward_size=None, saturation_penalty=0)
    dataset = collect_random_dataset(PointMassEnv(), 100)
    dataset["rewards"][::8] += 50
    pretrained_actor = copy.deepcopy(model.pretrain(dataset, 5).actor)
    model.train(5, 32)
    model._learn_context.is_pretraining = not is_online
    for network in (model.actor, model.critic):
        network.optimizer.param_groups[0]["lr"] = 0
    model._update_learning_rate, coefficient = lambda _: None, (8 if is_online else 2) / model._behavior_std
    batch = ReplayBatch(*map(torch.as_tensor, model._sample_batch(32, copy.deepcopy(model._rng))))
    model.train(1, 32)

    td_errors = torch.cat(model.critic(batch.observations, batch.actions), 1) - batch.rewards[:, None]
    limit = 3 * (1 + 1 / coefficient) * td_errors.abs().mean().item()
    assert (td_errors.abs() > limit).any()
    critic_loss = 2 * torch.nn.functional.huber_loss(td_errors, 0 * td_errors, "sum", limit) / 32
    q_values = model.critic.q1_forward(batch.observations, actions := model.actor(batch.observations))
    dq_da_rms = torch.autograd.grad(q_values.sum(), actions, retain_graph=True)[0].square().mean().sqrt()
    bc_actions = pretrained_actor(batch.observations) if is_online else batch.actions
    actor_loss = -q_values.mean() + coefficient * dq_da_rms * (actions - bc_actions).square().sum(1).mean() / 2
    for network, loss in ((model.critic, critic_loss), (model.actor, actor_loss)):
        params = list(network.parameters())
        torch.testing.assert_close([param.grad for param in params], list(torch.autograd.grad(loss, params)))


def test_batch_norm_is_frozen_once_it_has_statistics():
    dataset = collect_random_dataset(PointMassEnv(), 100)
    model = make_small_model(BatchNormDDPG).pretrain(dataset, 110).learn(10)
    norm = reload_model(model, PointMassEnv()).pretrain(dataset, 10).actor.heads[0].input_norm
    assert norm.num_batches_tracked == 100
    np.testing.assert_allclose(norm.running_var, np.var(dataset["observations"], 0), rtol=0.1)


def test_subclass_of_the_update_has_the_constraint():
    class Update(ActorCriticUpdate):
        def compute_critic_loss(self, td_errors):
            return super().compute_critic_loss(td_errors)

    models = [
        make_small_model(cls) for cls in (LayerNormTD3, type("Custom", (LayerNormTD3,), {"update_class": Update}))
    ]
    for model in models:
        model.pretrain(collect_random_dataset(PointMassEnv(), 100), 6)
    torch.testing.assert_close(*(model.policy.state_dict() for model in models), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "make_model",
    [
        *(lambda env, cls=cls: make_small_model(cls, env) for cls in (LayerNormTD3, BatchNormDDPG, COPDACGQ)),
        lambda env: make_small_model(COPDAC, env, "MlpPolicy", policy_kwargs={"net_arch": [8]}),
        make_replay_copdac,
    ],
)
def test_save_and_load_resume_exactly(make_model):
    dataset = collect_random_dataset(PointMassEnv(), 101)
    expected = make_model(make_point_mass_vec_env(2)).pretrain(dataset, 40, half_life=150).learn(90)
    model = make_model(env := make_point_mass_vec_env(2)).pretrain(dataset, 40, half_life=150)
    for n_timesteps, callback in ((34, None), (56, StepCallback())):
        model, previous = reload_model(model, env, force_reset=False), model
        if previous.replay_buffer is not None:
            model.load_replay_buffer(save_to_memory(previous.save_replay_buffer))
        model.learn(n_timesteps, callback, reset_num_timesteps=False)
    assert_same_weights(model, expected)


def test_compiled_loop_decays_constraint_like_python_loop():
    dataset = collect_random_dataset(gym.make("sb3_dpg/Pendulum-v0"), 200)
    compiled, python = (
        make_small_model(COPDAC, "sb3_dpg/Pendulum-v0").pretrain(dataset, 20, half_life=120).learn(2100, callback)
        for callback in (None, StepCallback())
    )
    assert compiled._compiled_rollout is not None and python._compiled_rollout is None
    assert_same_weights(compiled, python)


@parametrize_classes
def test_invalid_call_changes_nothing(algorithm_class):
    model, untouched = (make_small_model(algorithm_class, buffer_size=200) for _ in range(2))
    dataset = collect_random_dataset(PointMassEnv(), 50)
    invalid_calls = {
        r"\['actions'\] must be within": (dataset | {"actions": 2 * dataset["actions"]}, 5, {}),
        "buffer_size must be >= 201": (collect_random_dataset(PointMassEnv(), 201), 5, {}),
        "must be a mapping": ([dataset], 5, {}),
        "gradient_steps must be": (dataset, -1, {}),
        "bc_weight must be": (dataset, 5, {"bc_weight": 1}),
        "half_life must be": (dataset, 5, {"half_life": 0}),
    }
    for message, (data, gradient_steps, kwargs) in invalid_calls.items():
        with pytest.raises(ValueError, match=message):
            model.pretrain(data, gradient_steps, **kwargs)
    assert_same_weights(model.learn(30), untouched.learn(30))


def test_natural_gradient_is_rejected():
    with pytest.raises(ValueError, match="natural must be False for pretrain"):
        make_small_model(COPDAC, natural=True).pretrain(collect_random_dataset(PointMassEnv(), 10), 1)


@pytest.mark.parametrize("algorithm_class", [LayerNormTD3, COPDAC])
def test_vec_normalize_receives_the_dataset_statistics(algorithm_class):
    env, dataset = VecNormalize(make_vec_env(HeaterEnv)), make_heater_dataset()
    model = make_heater_model(algorithm_class, env).pretrain(dataset, 400, bc_weight=100)
    np.testing.assert_allclose(env.obs_rms.var, dataset["observations"].var(0), rtol=1e-3)
    np.testing.assert_allclose(env.ret_rms.var, dataset["rewards"].var(), rtol=1e-3)
    actions = model.export_policy()(torch.as_tensor(STATES)).numpy()
    np.testing.assert_allclose(actions, compute_controller_actions(STATES), atol=3)
    with pytest.raises(ValueError, match="requires an env with VecNormalize"):
        reload_model(model).pretrain(dataset, 1)


@pytest.mark.parametrize("algorithm_class", [LayerNormTD3, COPDAC])
def test_dict_observations_progress_bar_and_finished_schedule(algorithm_class, capsys):
    model = make_small_model(algorithm_class, DictObsEnv(), learning_rate=lambda progress: 0.01 * progress).learn(20)
    dataset = collect_random_dataset(DictObsEnv(), 60)
    assert model.pretrain(dataset, 3) is model and capsys.readouterr().err == ""
    model.pretrain(dataset, 70, progress_bar=True)
    assert "70/70" in capsys.readouterr().err
    assert model.logger.name_to_value["train/learning_rate"] == 0.01


def test_zero_gradient_steps_only_fill_the_buffer():
    model = make_small_model(LayerNormTD3).pretrain(collect_random_dataset(PointMassEnv(), 50), 0)
    assert model.replay_buffer.size() == 50
    assert_same_weights(model, make_small_model(LayerNormTD3))


def test_interrupt_stops_after_the_current_update():
    class Update(ActorCriticUpdate):
        def __call__(self, inputs):
            if model._n_updates == 3:
                signal.raise_signal(signal.SIGINT)
            return super().__call__(inputs)

    model = make_small_model(type("Custom", (LayerNormTD3,), {"update_class": Update}))
    with pytest.raises(KeyboardInterrupt):
        model.pretrain(collect_random_dataset(PointMassEnv(), 50), 1000)
    assert model.learn(5)._n_updates == 8


@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_her_buffer_receives_complete_episodes():
    env = BitFlippingEnv(3, continuous=True, max_steps=4)
    model = make_small_model(LayerNormTD3, env, "MultiInputPolicy", replay_buffer_class=HerReplayBuffer)
    model.pretrain(collect_random_dataset(env, 30), 2).learn(3)
    assert model._n_updates == 5 and model.replay_buffer.ep_length[:30].all()
