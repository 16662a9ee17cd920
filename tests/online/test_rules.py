"""Each update rule, run through `learn`, matches its reference implementation on the same transitions."""

from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import sb3_dpg
from tests import oracles
from tests.helpers import PointMassEnv, StepCallback, make_point_mass_vec_env


class Architecture(NamedTuple):
    policy: str
    policy_kwargs: dict
    compute_features: Callable
    hidden_sizes: list[int]

    def make_reference(self, n_outputs):
        return oracles.Approximator(self.compute_features, self.hidden_sizes, n_outputs)


LINEAR = Architecture(
    policy="LinearPolicy",
    policy_kwargs={"features": "raw", "features_kwargs": {"degree": 2}, "observation_scaling": "none"},
    compute_features=oracles.compute_quadratic_features,
    hidden_sizes=[],
)
MLP = Architecture(
    policy="MlpPolicy",
    policy_kwargs={"net_arch": [5, 4], "observation_scaling": "none"},
    compute_features=oracles.compute_affine_features,
    hidden_sizes=[5, 4],
)
GAMMA, NOISE_STD = 0.9, 0.7
LEARNING_RATES = {"actor": 0.004, "w": 0.03, "v": 0.02, "u": 0.01}
PAPER_KWARGS = {"normalize_steps": False, "scale_td_error": False, "respect_bounds": False}
OMITTED = object()
"""As the value of a keyword argument of `train_model`, removes that argument from the constructor call."""

parametrize_architectures = pytest.mark.parametrize("architecture", [LINEAR, MLP], ids=["linear", "mlp"])
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def copy_weights(model):
    return {name: tensor.numpy().astype(float) for name, tensor in model.policy.weights.items()}


def record_training(model, n_steps, zero_weights=(), weight_std=0.2):
    """Randomise all weight vectors except `zero_weights` and train. Return the initial weights and the transitions."""
    rng = np.random.default_rng(1)
    for name, tensor in model.policy.weights.items():
        tensor.copy_(torch.tensor(rng.normal(0, weight_std, len(tensor)) * (name not in zero_weights)))
    model.learn(0)
    initial_weights, transitions, observations = copy_weights(model), [], [model._last_obs]

    def record_step(model, step):
        for env_index, (done, info) in enumerate(zip(step["dones"], step["infos"], strict=True)):
            transition = oracles.Transition(
                env_index=env_index,
                state=observations[-1][env_index],
                action=step["buffer_actions"][env_index].astype(float),
                reward=float(step["rewards"][env_index]),
                next_state=info["terminal_observation"] if done else step["new_obs"][env_index],
                discount=0.0 if done and not info["TimeLimit.truncated"] else GAMMA,
                done=done,
            )
            transitions.append(transition)
        observations.append(step["new_obs"].copy())

    model.learn(n_steps, StepCallback(record_step), reset_num_timesteps=False)
    return initial_weights, transitions


def train_model(algorithm_class, architecture, action_dim, zero_weights=(), n_envs=2, weight_std=0.2, **kwargs):
    """Return a model trained on 80 transitions, its initial weights and the transitions."""
    env = make_point_mass_vec_env(
        n_envs, action_space=spaces.Box(-1, 1, (action_dim,)), length=4, termination_bound=0.95
    )
    kwargs = {"qf_learning_rate": LEARNING_RATES["w"]} | PAPER_KWARGS | kwargs
    model = algorithm_class(
        architecture.policy,
        env,
        LEARNING_RATES["actor"],
        gamma=GAMMA,
        noise_std=NOISE_STD,
        policy_kwargs=architecture.policy_kwargs,
        seed=3,
        **{name: value for name, value in kwargs.items() if value is not OMITTED},
    )
    initial_weights, transitions = record_training(model, 80, zero_weights, weight_std)
    # The data must include truncation, termination and clipped actions.
    episode_cases = {(transition.done, transition.discount) for transition in transitions}
    assert episode_cases == {(False, GAMMA), (True, GAMMA), (True, 0.0)}
    assert any(np.abs(transition.action).max() > 1 for transition in transitions)
    return model, initial_weights, transitions


def assert_weights_match(model, initial_weights, expected):
    actual = copy_weights(model)
    assert actual.keys() == expected.keys()
    assert np.abs(expected["actor"] - initial_weights["actor"]).max() > 1e-3
    for name in actual:
        np.testing.assert_allclose(actual[name], expected[name], atol=2e-5, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("action_dim", [1, 3])
@parametrize_architectures
@pytest.mark.parametrize("natural", [False, True])
@pytest.mark.parametrize("gq_rule", [None, "full", "printed"])
def test_copdac_matches_reference(architecture, action_dim, natural, gq_rule):
    gq_kwargs = {"gq_rule": gq_rule, "correction_learning_rate": LEARNING_RATES["u"]} if gq_rule else {}
    algorithm_class = sb3_dpg.COPDACGQ if gq_rule else sb3_dpg.COPDAC
    model, initial_weights, transitions = train_model(
        algorithm_class, architecture, action_dim, vf_learning_rate=LEARNING_RATES["v"], natural=natural, **gq_kwargs
    )
    assert ("value_correction" in initial_weights) == (gq_rule == "full")
    mu, value, weights = architecture.make_reference(action_dim), architecture.make_reference(1), initial_weights
    for transition in transitions:
        weights = oracles.update_copdac(weights, transition, mu, value, LEARNING_RATES, natural)
    assert_weights_match(model, initial_weights, weights)


@parametrize_architectures
@pytest.mark.parametrize("gq_rule", [None, "full", "printed"])
def test_copdac_with_traces_matches_reference(architecture, gq_rule):
    gq_kwargs = {"gq_rule": gq_rule, "correction_learning_rate": LEARNING_RATES["u"]} if gq_rule else {}
    algorithm_class = sb3_dpg.COPDACGQ if gq_rule else sb3_dpg.COPDAC
    model, initial_weights, transitions = train_model(
        algorithm_class, architecture, 3, vf_learning_rate=LEARNING_RATES["v"], trace_decay=0.7, **gq_kwargs
    )
    mu, value, weights, traces = (
        architecture.make_reference(3),
        architecture.make_reference(1),
        initial_weights,
        [{}, {}],
    )
    for transition in transitions:
        weights = oracles.update_copdac(
            weights, transition, mu, value, LEARNING_RATES, False, traces[transition.env_index], GAMMA, 0.7
        )
    assert_weights_match(model, initial_weights, weights)


def test_gq_lambda_correction_is_the_inner_product_of_u_and_the_traces():
    """With a constant u, the accumulated inner product is exactly that of Maei and Sutton 2010."""
    rates = LEARNING_RATES | {"u": 0.0}
    model, initial_weights, transitions = train_model(
        sb3_dpg.COPDACGQ, LINEAR, 3, vf_learning_rate=rates["v"], correction_learning_rate=0.0, trace_decay=0.7
    )
    mu, value, weights, all_traces = LINEAR.make_reference(3), LINEAR.make_reference(1), initial_weights, [{}, {}]
    for transition in transitions:
        traces = all_traces[transition.env_index]
        weights = oracles.update_copdac(weights, transition, mu, value, rates, False, traces, GAMMA, 0.7)
        if traces:
            inner_product = traces["w"] @ weights["advantage_correction"] + traces["v"] @ weights["value_correction"]
            assert traces["u"] == pytest.approx(inner_product)
    assert_weights_match(model, initial_weights, weights)


def test_preconditioned_copdac_matches_documented_equations():
    architecture = MLP._replace(policy_kwargs=MLP.policy_kwargs | {"net_arch": [9, 7]})
    kwargs = {"normalize_steps": OMITTED, "scale_td_error": OMITTED, "vf_learning_rate": LEARNING_RATES["v"]}
    model, initial_weights, transitions = train_model(
        sb3_dpg.COPDAC, architecture, 3, trace_decay=0.7, lr_decay=0.1, action_penalty=0.3, **kwargs
    )
    mu, value = (
        oracles.Approximator(oracles.compute_affine_features, [9, 7], n_outputs, oracles.apply_layer_norm_and_relu)
        for n_outputs in (3, 1)
    )
    precondition_actor, precondition_critic = oracles.Preconditioner(mu, False), oracles.Preconditioner(value, True)
    theta, w, v = (initial_weights[name].copy() for name in ("actor", "advantage", "value"))
    traces, squared_offsets, squared_dq_das, squared_deltas = np.zeros((2, 2), object), [], [], []
    for n_updates, transition in enumerate(transitions, 1):
        state, mean = transition.state, mu(theta, transition.state)
        offset, dq_da = transition.action - mean, mu.compute_jacobian(theta, state).T @ w
        next_value = transition.discount * value(v, transition.next_state)[0]
        delta = transition.reward + next_value - value(v, state)[0] - offset @ dq_da
        squared_offsets.append(offset @ offset)
        squared_dq_das.append(dq_da @ dq_da)
        squared_deltas.append(delta**2)
        f, f_scale = precondition_actor(theta, state, offset)
        phi, phi_scale = precondition_critic(v, state, np.ones(1), np.sqrt(np.mean(squared_deltas)))
        f_scale /= max(np.mean(squared_offsets), LEARNING_RATES["w"] * squared_offsets[-1])
        e_w, e_v = (
            GAMMA * 0.7 * trace + gradient
            for trace, gradient in zip(traces[transition.env_index], (f_scale * f, phi_scale * phi), strict=True)
        )
        traces[transition.env_index, 0], traces[transition.env_index, 1] = (0, 0) if transition.done else (e_w, e_v)
        actor_lr = LEARNING_RATES["actor"] / np.sqrt(1 + 0.1 * n_updates)
        direction, scale = precondition_actor(
            theta, state, actor_lr * (dq_da / np.sqrt(np.mean(squared_dq_das)) - 0.3 * mean)
        )
        theta, w, v = (
            theta + scale * direction,
            w + LEARNING_RATES["w"] * delta * e_w,
            v + LEARNING_RATES["v"] * delta * e_v,
        )
    assert_weights_match(model, initial_weights, {"actor": theta, "advantage": w, "value": v})


def test_copdac_defaults_match_documented_equations():
    """Check `normalize_steps`, `scale_td_error` and `respect_bounds` against their definitions in docs/online.md."""
    kwargs = dict.fromkeys(PAPER_KWARGS, OMITTED) | {"vf_learning_rate": LEARNING_RATES["v"]}
    model, initial_weights, transitions = train_model(sb3_dpg.COPDAC, LINEAR, 3, weight_std=0.8, **kwargs)
    theta, w = (initial_weights[name].reshape(-1, 3).copy() for name in ("actor", "advantage"))
    v = initial_weights["value"].copy()
    squared_td_errors, squared_offsets, n_masked = [], [], 0
    for transition in transitions:
        phi, next_phi = map(oracles.compute_quadratic_features, (transition.state, transition.next_state))
        mean, dq_da = phi @ theta, phi @ w
        offset = transition.action - mean
        delta = transition.reward + transition.discount * next_phi @ v - phi @ v - offset @ dq_da
        squared_td_errors.append(delta**2)
        squared_offsets.append(offset @ offset)
        exceeds_bound = (np.abs(mean) >= 1) & (mean * dq_da > 0)
        n_masked += exceeds_bound.sum()
        actor_lr = LEARNING_RATES["actor"] / np.sqrt(np.mean(squared_td_errors))
        theta += actor_lr * np.outer(phi, dq_da * ~exceeds_bound) / (phi @ phi)
        w += LEARNING_RATES["w"] * delta * np.outer(phi, offset) / (phi @ phi) / np.mean(squared_offsets)
        v += LEARNING_RATES["v"] * delta * phi / (phi @ phi)
    assert n_masked
    assert_weights_match(model, initial_weights, {"actor": theta.ravel(), "advantage": w.ravel(), "value": v})


@pytest.mark.parametrize("action_dim", [1, 3])
@parametrize_architectures
@pytest.mark.parametrize("algorithm_class", [sb3_dpg.OPDAC, sb3_dpg.SarsaDAC])
@pytest.mark.parametrize("dueling", [True, False])
def test_general_critic_matches_reference(algorithm_class, architecture, action_dim, dueling):
    model, initial_weights, transitions = train_model(algorithm_class, architecture, action_dim, dueling=dueling)
    mu = architecture.make_reference(action_dim)
    critic = architecture.make_reference(len(oracles.compute_quadratic_features(np.zeros(action_dim))))
    weights, previous_transitions = initial_weights, {}
    for transition in transitions:
        if previous := previous_transitions.pop(transition.env_index, None):
            weights = oracles.update_general_critic(
                weights, previous, transition.action, mu, critic, LEARNING_RATES, dueling
            )
        if algorithm_class is sb3_dpg.OPDAC or transition.done:
            weights = oracles.update_general_critic(weights, transition, None, mu, critic, LEARNING_RATES, dueling)
        else:
            previous_transitions[transition.env_index] = transition
    assert_weights_match(model, initial_weights, weights)


@parametrize_architectures
@pytest.mark.parametrize("trace_decay", [0.0, 0.6])
@pytest.mark.parametrize(
    ("algorithm_class", "kwargs"),
    [
        (sb3_dpg.StochasticAC, {}),
        (sb3_dpg.OffPAC, {"max_importance_ratio": None}),
        (sb3_dpg.OffPAC, {"max_importance_ratio": None, "correction_learning_rate": LEARNING_RATES["u"]}),
    ],
)
def test_stochastic_actor_critic_matches_reference(algorithm_class, kwargs, architecture, trace_decay):
    model, initial_weights, transitions = train_model(
        algorithm_class, architecture, 3, trace_decay=trace_decay, **kwargs
    )
    weights, traces = initial_weights, [{}, {}]
    for transition in transitions:
        weights = oracles.update_actor_critic(
            weights,
            traces[transition.env_index],
            transition,
            mu=architecture.make_reference(3),
            value=architecture.make_reference(1),
            learning_rates=LEARNING_RATES,
            gamma=GAMMA,
            trace_decay=trace_decay,
            initial_std=NOISE_STD,
            off_policy=algorithm_class is sb3_dpg.OffPAC,
        )
    assert_weights_match(model, initial_weights, weights)


@parametrize_architectures
@pytest.mark.parametrize("baseline", [False, True])
def test_reinforce_matches_reference(architecture, baseline):
    kwargs = {} if baseline else {"qf_learning_rate": OMITTED, "zero_weights": ["value"]}
    model, initial_weights, transitions = train_model(
        sb3_dpg.Reinforce, architecture, 3, n_envs=1, baseline=baseline, **kwargs
    )
    mu, value = architecture.make_reference(3), architecture.make_reference(1)
    weights, episode, learning_rates = initial_weights, [], LEARNING_RATES | {"w": LEARNING_RATES["w"] * baseline}
    for transition in transitions:
        episode.append(transition)
        if transition.done:
            weights = oracles.update_reinforce(weights, episode, mu, value, learning_rates, NOISE_STD)
            episode = []
    assert_weights_match(model, initial_weights, weights)


@pytest.mark.parametrize("algorithm_class", [sb3_dpg.BanditCOPDAC, sb3_dpg.BanditStochasticAC])
@pytest.mark.parametrize("respect_bounds", [False, True])
def test_bandit_mean_stops_at_action_bound(algorithm_class, respect_bounds):
    env = gym.wrappers.TransformAction(  # the optimum, 4, maps to 2
        gym.make("sb3_dpg/Bandit10-v0"), lambda action: 2 * action, spaces.Box(-1, 1, (10,))
    )
    model = algorithm_class("LinearPolicy", env, 0.02, noise_std=0.3, respect_bounds=respect_bounds, seed=0)
    model.policy.get_weight_vector("actor")[:] = 1
    mean_actions = model.learn(model.batch_size).policy.outputs("actor", 0)
    assert (mean_actions.max() <= 1) == respect_bounds


@pytest.mark.parametrize("algorithm_class", [sb3_dpg.BanditCOPDAC, sb3_dpg.BanditStochasticAC])
def test_bandit_rules_match_least_squares(algorithm_class):
    learning_rate, noise_std, batch_size = 1e-4, 0.1, 20
    env = gym.make("sb3_dpg/Bandit10-v0")
    model = algorithm_class("LinearPolicy", env, learning_rate, noise_std=noise_std, seed=0, **PAPER_KWARGS)
    initial_weights, transitions = record_training(model, 3 * batch_size)
    theta, log_std = initial_weights["actor"], initial_weights.get("shared_log_std", np.zeros(1))
    for start in range(0, 3 * batch_size, batch_size):
        batch = transitions[start : start + batch_size]
        offsets = np.array([transition.action for transition in batch]) - theta
        features, std = offsets, noise_std * np.exp(log_std)
        if algorithm_class is sb3_dpg.BanditStochasticAC:
            features = np.column_stack([offsets / std**2, ((offsets / std) ** 2 - 1).sum(axis=1)])
        design_matrix = np.column_stack([features, np.ones(batch_size)])
        w = np.linalg.lstsq(design_matrix, [transition.reward for transition in batch])[0][:-1]
        grad = w if algorithm_class is sb3_dpg.BanditCOPDAC else features.T @ features @ w / batch_size
        theta, log_std = theta + learning_rate * grad[:10], log_std + learning_rate * grad[10:].sum()
    np.testing.assert_allclose(copy_weights(model)["actor"], theta, atol=1e-4)
    np.testing.assert_allclose(copy_weights(model).get("shared_log_std", 0), log_std, atol=1e-4)
    assert np.abs(theta - initial_weights["actor"]).max() > 0.01


def test_replay_uses_unclipped_actions():
    model = sb3_dpg.COPDAC(
        LINEAR.policy,
        PointMassEnv(),
        LEARNING_RATES["actor"],
        qf_learning_rate=LEARNING_RATES["w"],
        vf_learning_rate=LEARNING_RATES["v"],
        gamma=GAMMA,
        noise_std=1.5,
        buffer_size=1,
        batch_size=2,
        gradient_steps=3,
        policy_kwargs=LINEAR.policy_kwargs,
        seed=0,
        **PAPER_KWARGS,
    )
    initial_weights, transitions = record_training(model, 15)
    mu, value, weights = LINEAR.make_reference(2), LINEAR.make_reference(1), initial_weights
    for transition in transitions:
        for _ in range(model.gradient_steps * model.batch_size):
            weights = oracles.update_copdac(weights, transition, mu, value, LEARNING_RATES)
    assert_weights_match(model, initial_weights, weights)
