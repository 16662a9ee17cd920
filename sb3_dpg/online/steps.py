"""The kernels of one vectorized env step, shared by the Python loop and the compiled rollout."""

from typing import Any, NamedTuple

import numpy as np

from sb3_dpg.common.actions import ActionBounds, unscale_actions
from sb3_dpg.common.errors import MAX_ABS_INPUT
from sb3_dpg.jit.compilation import kernel
from sb3_dpg.online.agent import (
    LearnerState,
    Status,
    Transition,
    encode_observation,
    get_clipped_log_std,
    mean_action,
    update,
)
from sb3_dpg.online.encoder import Scaler, update_scaler, write_features
from sb3_dpg.online.features.feature_map import FeatureMap
from sb3_dpg.online.network import Network, add_gradient, backward, forward
from sb3_dpg.online.vector_ops import copy_into, fill, subtract_into


class StepBuffers(NamedTuple):
    """The inputs and outputs of the step kernels. Every array has shape (n_envs, ...)."""

    action_bounds: ActionBounds
    normal_samples: np.ndarray
    """Standard normal samples, or the output of an SB3 `action_noise`; written by the caller."""
    noise: np.ndarray
    """The state of the AR(1) exploration noise."""
    actions: np.ndarray
    """In normalized units, before clipping."""
    env_actions: np.ndarray
    """In the env's units, clipped to the action space."""
    observations: np.ndarray
    new_observations: np.ndarray
    """Where `dones` is set, the first observation of the next episode."""
    terminal_observations: np.ndarray
    """Valid where `dones` is set."""
    rewards: np.ndarray
    dones: np.ndarray
    terminated: np.ndarray
    """Valid where `dones` is set. False for a truncated episode, whose last transition bootstraps."""


@kernel
def sample_actions(learner: LearnerState, buffers: StepBuffers) -> int:
    """Write `buffers.actions` and `buffers.env_actions`: mu(s) plus exploration noise. Return a `Status` value."""
    hyperparams, stats = learner.dials[0], learner.train_stats[0]
    correlation = hyperparams.noise_correlation
    for env_index in range(len(buffers.actions)):
        mean = log_std = mean_action(learner, env_index)  # `log_std` needs an array type on every path
        if hyperparams.samples_learned_std:
            log_std = forward(learner.log_std, env_index)
        for axis in range(len(mean)):
            innovation = np.sqrt(1 - correlation**2) * buffers.normal_samples[env_index, axis]
            noise = correlation * buffers.noise[env_index, axis] + innovation
            buffers.noise[env_index, axis] = noise
            relative_std = np.exp(get_clipped_log_std(log_std, axis)) if hyperparams.samples_learned_std else 1.0
            buffers.actions[env_index, axis] = mean[axis] + hyperparams.noise_std * relative_std * noise
            stats.n_saturated += abs(mean[axis]) >= 1
    stats.n_actions_since_log += buffers.actions.size
    unscale_actions(buffers.action_bounds, buffers.actions, buffers.env_actions)
    return stats.status


@kernel
def _is_valid_input(values: np.ndarray) -> bool:
    is_valid = True
    for value in values:
        is_valid &= abs(value) <= MAX_ABS_INPUT
    return is_valid


@kernel
def _copy_features(network: Network, source_slot: int, target_slot: int) -> None:
    copy_into(network.indices[target_slot], network.indices[source_slot])
    copy_into(network.values[target_slot], network.values[source_slot])


@kernel
def set_observations(learner: LearnerState, buffers: StepBuffers, update_stats: bool) -> None:
    """Make `buffers.new_observations` the current states, without learning.

    :param update_stats: Add them to the scaler's running statistics; False if they have been added already.
    """
    if update_stats:
        update_scaler(learner.scaler, buffers.new_observations)
    for env_index in range(len(buffers.actions)):
        copy_into(buffers.observations[env_index], buffers.new_observations[env_index])
        encode_observation(learner, buffers.observations[env_index], env_index)


@kernel
def learn_from_step(rule: Any, learner: LearnerState, buffers: StepBuffers) -> int:
    """Apply `rule` to each env's transition in order, and make its new state current. Return a `Status` value."""
    n_envs, next_slot = len(buffers.actions), learner.next_slot
    is_valid = _is_valid_input(buffers.rewards)
    for env_index in range(n_envs):
        is_valid &= _is_valid_input(buffers.new_observations[env_index])
        is_valid &= not buffers.dones[env_index] or _is_valid_input(buffers.terminal_observations[env_index])
    if not is_valid:
        return Status.INVALID_INPUT.value
    update_scaler(learner.scaler, buffers.new_observations)
    for env_index in range(n_envs):
        done, new_observation = buffers.dones[env_index], buffers.new_observations[env_index]
        encode_observation(learner, buffers.terminal_observations[env_index] if done else new_observation, next_slot)
        transition = Transition(
            env_index=env_index,
            observation=buffers.observations[env_index],
            here=env_index,
            action=buffers.actions[env_index],
            reward=buffers.rewards[env_index],
            next_slot=next_slot,
            discount=0.0 if done and buffers.terminated[env_index] else learner.dials[0].gamma,
            done=done,
        )
        update(rule, learner, transition)
        copy_into(buffers.observations[env_index], new_observation)
        if done:
            fill(buffers.noise[env_index], 0.0)
            encode_observation(learner, new_observation, env_index)
        else:
            _copy_features(learner.actor, next_slot, env_index)
            if not learner.shares_features:
                _copy_features(learner.critic, next_slot, env_index)
    return learner.train_stats[0].status


@kernel
def learn_from_batch(
    rule: Any,
    learner: LearnerState,
    observations: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    next_observations: np.ndarray,
    discounts: np.ndarray,
    dones: np.ndarray,
) -> int:
    """Apply `rule` to each transition of a batch in order, and end its traces at `dones`. Return a `Status` value."""
    for index in range(len(actions)):
        encode_observation(learner, observations[index], learner.scratch_slot)
        encode_observation(learner, next_observations[index], learner.next_slot)
        transition = Transition(
            env_index=0,
            observation=observations[index],
            here=learner.scratch_slot,
            action=actions[index],
            reward=rewards[index],
            next_slot=learner.next_slot,
            discount=discounts[index],
            done=dones[index],
        )
        update(rule, learner, transition)
        if learner.train_stats[0].status != Status.OK:
            break
    return learner.train_stats[0].status


@kernel
def clone_actions(learner: LearnerState, observations: np.ndarray, actions: np.ndarray, learning_rate: float) -> None:
    """Move mu(s) towards each row of `actions` in turn, by the fraction `learning_rate` of the difference."""
    actor, slot, errors = learner.actor, learner.scratch_slot, learner.work.actor_cotangent
    for index in range(len(actions)):
        write_features(actor, learner.actor_features, learner.scaler, observations[index], slot)
        subtract_into(errors, actions[index], forward(actor, slot))
        add_gradient(actor, slot, actor.weights, learning_rate * backward(actor, slot, errors))


@kernel
def evaluate_network(
    network: Network, feature_map: FeatureMap, scaler: Scaler, observations: np.ndarray, out: np.ndarray
) -> None:
    """Write the outputs for `observations`, shape (batch_size, n_inputs), to `out`, shape (batch_size, n_outputs)."""
    for index in range(len(observations)):
        write_features(network, feature_map, scaler, observations[index], 0)
        copy_into(out[index], forward(network, 0))
