"""The state that update rules operate on, and the kernels that they share.

Actions are in normalised units: the action space's bounds map to -1 and 1.
"""

import enum
from typing import Any, NamedTuple

import numpy as np

from sb3_dpg.common.errors import MAX_TD_ERROR_RATIO, TD_ERROR_CLIP
from sb3_dpg.jit.compilation import kernel, method_kernel, view_kernel
from sb3_dpg.online.encoder import Scaler, write_features
from sb3_dpg.online.features.feature_map import FeatureMap
from sb3_dpg.online.network import Network, add_gradient, backward, forward
from sb3_dpg.online.vector_ops import dot

MAX_ABS_ACTION_MEAN = 1e6
"""An actor output of greater magnitude counts as divergence."""

MAX_ABS_LOG_STD = 10.0
"""The log-std network's output is clipped to this magnitude."""

_TD_ERROR_WINDOW = 10_000  # updates in the running mean of the squared TD error
_ACTION_OFFSET_WINDOW = 1_000  # updates in the running mean of |a - mu(s)|^2
_CLIP_WINDOW = 1_000  # updates in the running mean of the absolute TD error
_DQ_DA_WINDOW = 1_000  # updates in the running mean of |dQ/da|^2


class Status(enum.IntEnum):
    """Error codes of the kernels, which do not raise."""

    OK = 0
    INVALID_INPUT = 1
    CRITIC_DIVERGED = 2
    ACTOR_DIVERGED = 3


class KernelHyperparams(NamedTuple):
    """The hyperparameters that kernels read, with schedules evaluated. Each `*_rate` is a learning rate."""

    actor_rate: float
    gamma: float
    noise_std: float
    noise_correlation: float
    scale_td_error: bool
    respect_bounds: bool
    samples_learned_std: bool
    """Whether the behaviour policy multiplies `noise_std` by the learned relative standard deviation."""
    actor_decay: float
    """After n updates the actor's learning rate is divided by sqrt(1 + actor_decay n)."""
    qf_rate: float = 0.0
    vf_rate: float = 0.0
    correction_rate: float = 0.0
    bc_coefficient: float = 0.0
    """After `pretrain`, the inverse of the distance from the cloned policy at which the actor's steps balance."""


HYPERPARAMS_DTYPE = np.dtype(list(KernelHyperparams.__annotations__.items()), align=True)

# Checkpoints are copied into this by position: keep the order and the number of fields.
TRAIN_STATS_DTYPE = np.dtype(
    [
        ("td_error_mean_sq", "f8"),
        ("action_offset_mean_sq", "f8"),
        ("max_abs_reward", "f8"),
        ("abs_td_error_sum", "f8"),
        ("n_saturated", "f8"),
        ("n_updates", "i8"),
        ("n_updates_since_log", "i8"),
        ("n_actions_since_log", "i8"),
        ("status", "i8"),
    ]
)


class WorkVectors(NamedTuple):
    """Preallocated temporaries of the built-in rules, each float32 of shape (action_dim,)."""

    action_offset: np.ndarray
    clipped_action: np.ndarray
    dq_da: np.ndarray
    actor_cotangent: np.ndarray
    grad_mean: np.ndarray
    grad_log_std: np.ndarray


class BehaviorConstraint(NamedTuple):
    """What keeps a pretrained actor near a dataset's policy. It is unused while `bc_coefficient` is 0."""

    network: Network
    """The cloned policy. It shares the actor's features."""
    dq_da_mean_sq: np.ndarray
    """The running mean square of dQ/da's elements, shape (1,)."""
    mean_abs_td_error: np.ndarray
    """A running mean, shape (1,)."""


class LearnerState(NamedTuple):
    """The kernels' view of a model. Slot i of each network holds the current state of env i."""

    actor: Network
    log_std: Network
    """The log of a Gaussian policy's standard deviation over `noise_std`. Unused by deterministic policies."""
    critic: Network
    actor_features: FeatureMap
    critic_features: FeatureMap
    shares_features: bool
    scaler: Scaler
    next_slot: int
    """The slot of the next state during an update."""
    scratch_slot: int
    """The slot for a stored observation, such as one from the replay buffer."""
    dials: np.ndarray
    """The current `KernelHyperparams`: shape (1,), HYPERPARAMS_DTYPE."""
    train_stats: np.ndarray
    """Shape (1,), TRAIN_STATS_DTYPE."""
    dq_da_mean_sq: np.ndarray
    """The running mean of |dQ/da|^2, shape (1,). Empty unless the steps are preconditioned."""
    behavior: BehaviorConstraint
    work: WorkVectors
    scratch: np.ndarray
    """Temporaries for user-defined rules, float32 of shape (3, action_dim)."""
    one: np.ndarray
    """The vector [1], the cotangent for `backward` on a network with one output."""


class Transition(NamedTuple):
    """One transition (s, a, r, s') whose states have been encoded."""

    env_index: int
    observation: np.ndarray
    here: int
    """The slot that holds the features of s."""
    action: np.ndarray
    """As sampled, before clipping."""
    reward: float
    next_slot: int
    """The slot that holds the features of s'."""
    discount: float
    """0 if the episode terminated, otherwise gamma."""
    done: bool
    """Whether the episode terminated or was truncated."""


@method_kernel
def update(rule: Any, learner: LearnerState, transition: Transition) -> None:
    """Call `rule.update(learner, transition)`, which updates weights in place."""


@kernel
def encode_observation(learner: LearnerState, observation: np.ndarray, slot: int) -> None:
    """Write the actor's and the critic's features of a flat `observation` to `slot`."""
    write_features(learner.actor, learner.actor_features, learner.scaler, observation, slot)
    if not learner.shares_features:
        write_features(learner.critic, learner.critic_features, learner.scaler, observation, slot)


@kernel
def _check_actor_output(train_stats: np.ndarray, mean: np.ndarray) -> None:
    for axis in range(len(mean)):
        if not abs(mean[axis]) <= MAX_ABS_ACTION_MEAN:
            train_stats[0].status = Status.ACTOR_DIVERGED.value


@view_kernel
def mean_action(learner: LearnerState, slot: int) -> np.ndarray:
    """Compute mu(s) at `slot`, unclipped, shape (action_dim,). Set the status if the actor has diverged."""
    mean = forward(learner.actor, slot)
    _check_actor_output(learner.train_stats, mean)
    return mean


@kernel
def get_clipped_log_std(log_std: np.ndarray, axis: int) -> float:
    """Return the clipped output of the log-std network for an action axis. A single output applies to all axes."""
    return min(max(log_std[min(axis, len(log_std) - 1)], -MAX_ABS_LOG_STD), MAX_ABS_LOG_STD)


@kernel
def state_td_error(learner: LearnerState, transition: Transition) -> float:
    """Compute the TD error r + gamma V(s') - V(s), with a forward pass of the critic at both states."""
    next_value = forward(learner.critic, transition.next_slot)[0]
    return transition.reward + transition.discount * next_value - forward(learner.critic, transition.here)[0]


@kernel
def accept(learner: LearnerState, transition: Transition, td_error: float) -> bool:
    """Check `td_error` for divergence and record it in `learner.train_stats`.

    :return: False if the actor or the critic has diverged, in which case the rule must not change any weight.
    """
    stats = learner.train_stats[0]
    stats.max_abs_reward = max(stats.max_abs_reward, abs(transition.reward), 1.0)
    if stats.status == Status.OK and not abs(td_error) <= min(MAX_TD_ERROR_RATIO * stats.max_abs_reward, 1e18):
        stats.status = Status.CRITIC_DIVERGED.value
    if stats.status != Status.OK:
        return False
    stats.n_updates += 1
    stats.n_updates_since_log += 1
    stats.abs_td_error_sum += abs(td_error)
    stats.td_error_mean_sq += (td_error * td_error - stats.td_error_mean_sq) / min(stats.n_updates, _TD_ERROR_WINDOW)
    if learner.critic.preconditioner.is_enabled:
        learner.critic.preconditioner.td_error_rms[0] = np.sqrt(stats.td_error_mean_sq)
    return True


@kernel
def clip_td_error(learner: LearnerState, td_error: float) -> float:
    """Return an accepted `td_error`, clipped as `TD_ERROR_CLIP` describes if the actor has a behavior constraint."""
    bc_coefficient, mean_abs = learner.dials[0].bc_coefficient, learner.behavior.mean_abs_td_error
    if bc_coefficient == 0:
        return td_error
    mean_abs[0] += (abs(td_error) - mean_abs[0]) / min(learner.train_stats[0].n_updates, _CLIP_WINDOW)
    limit = TD_ERROR_CLIP * (1 + 1 / bc_coefficient) * mean_abs[0]
    return min(max(td_error, -limit), limit)


@kernel
def compute_offset_step_scale(learner: LearnerState, squared_offset: float) -> float:
    """Update the running mean of |a - mu(s)|^2, with which the squared norm of the compatible features grows.

    :param squared_offset: |a - mu(s)|^2 of this transition.
    :return: The factor that normalises the advantage's learning rate; 1 without `normalize_steps`.
    """
    if not learner.actor.normalize_steps:
        return 1.0
    stats = learner.train_stats[0]
    window = min(stats.n_updates, _ACTION_OFFSET_WINDOW)
    stats.action_offset_mean_sq += (squared_offset - stats.action_offset_mean_sq) / window
    # The second term keeps the step for an outlier from overshooting.
    return 1 / (max(stats.action_offset_mean_sq, min(learner.dials[0].qf_rate, 1.0) * squared_offset) + 1e-30)


@kernel
def _get_decayed_actor_lr(learner: LearnerState) -> float:
    hyperparams = learner.dials[0]
    if hyperparams.actor_decay == 0:
        return hyperparams.actor_rate
    return hyperparams.actor_rate / np.sqrt(1 + hyperparams.actor_decay * learner.train_stats[0].n_updates)


@kernel
def compute_actor_lr(learner: LearnerState) -> float:
    """Return the actor's decayed learning rate, divided by the running RMS of the TD error if `scale_td_error`."""
    if learner.dials[0].scale_td_error:
        return _get_decayed_actor_lr(learner) / (np.sqrt(learner.train_stats[0].td_error_mean_sq) + 1e-30)
    return _get_decayed_actor_lr(learner)


@kernel
def exceeds_bound(learner: LearnerState, value: float, direction: float, low: float = -1.0, high: float = 1.0) -> bool:
    """Return whether `respect_bounds` is set and a step along `direction` moves `value` further out of (low, high)."""
    return learner.dials[0].respect_bounds and ((direction > 0 and value >= high) or (direction < 0 and value <= low))


@kernel
def _add_behavior_constraint(learner: LearnerState, slot: int, mean: np.ndarray, dq_da: np.ndarray, lr: float) -> None:
    """Add the step of the penalty k |mu(s) - beta(s)|^2 / 2 to `actor_cotangent`, for the cloned policy beta.

    As in the deep family, k is `bc_coefficient` times the root mean square of dQ/da. The step is implicit, so that it
    cannot overshoot beta(s).
    """
    cotangent, mean_sq = learner.work.actor_cotangent, learner.behavior.dq_da_mean_sq
    mean_sq[0] += (dot(dq_da, dq_da) / len(dq_da) - mean_sq[0]) / min(learner.train_stats[0].n_updates, _DQ_DA_WINDOW)
    gain = lr * learner.dials[0].bc_coefficient * np.sqrt(mean_sq[0])
    behavior_mean = forward(learner.behavior.network, slot)
    for axis in range(len(cotangent)):
        cotangent[axis] = (cotangent[axis] - gain * (mean[axis] - behavior_mean[axis])) / (1 + gain)


@kernel
def apply_dpg_step(
    learner: LearnerState, slot: int, mean: np.ndarray, dq_da: np.ndarray, action_penalty: float
) -> None:
    """Take the deterministic policy gradient step theta += alpha_theta J dq_da (Silver et al. 2014, eq. 13).

    :param slot: The slot of s, on which `mean_action` has been called.
    :param mean: mu(s), shape (action_dim,).
    :param dq_da: The gradient of Q(s, a) with respect to a at mu(s), shape (action_dim,).
    :param action_penalty: The step also moves mu(s) towards 0, by this times the learning rate times mu(s).
    """
    cotangent, actor_lr = learner.work.actor_cotangent, compute_actor_lr(learner)
    decayed_lr, mean_sq = _get_decayed_actor_lr(learner), learner.dq_da_mean_sq
    if len(mean_sq) and learner.dials[0].scale_td_error:
        mean_sq[0] += (dot(dq_da, dq_da) - mean_sq[0]) / min(learner.train_stats[0].n_updates, _DQ_DA_WINDOW)
        actor_lr = decayed_lr / (np.sqrt(mean_sq[0]) + 1e-30)
    for axis in range(len(cotangent)):
        step = actor_lr * dq_da[axis] - decayed_lr * action_penalty * mean[axis]
        cotangent[axis] = 0.0 if exceeds_bound(learner, mean[axis], step) else step
    if learner.dials[0].bc_coefficient:
        _add_behavior_constraint(learner, slot, mean, dq_da, actor_lr)
    add_gradient(learner.actor, slot, learner.actor.weights, backward(learner.actor, slot, cotangent))
