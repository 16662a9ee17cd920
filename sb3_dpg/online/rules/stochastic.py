"""Stochastic policy gradient rules for the Gaussian policy pi = N(mu(s), (noise_std * exp(log_std(s)))^2)."""

from typing import NamedTuple

import numpy as np

from sb3_dpg.jit.compilation import kernel
from sb3_dpg.online.agent import (
    LearnerState,
    Transition,
    accept,
    compute_actor_lr,
    exceeds_bound,
    get_clipped_log_std,
    mean_action,
    state_td_error,
)
from sb3_dpg.online.network import Network, add_gradient, backward, forward, jvp
from sb3_dpg.online.traces import step_along_trace
from sb3_dpg.online.vector_ops import add_scaled, dot, fill

LOG_STD_RANGE = (-4.0, 1.0)
"""With `respect_bounds`, updates do not move log_std(s) further outside this range."""

OFF_POLICY_LOG_STD_RANGE = (-0.7, 0.0)
"""The same for Off-PAC. Outside this range its importance ratios have too high a variance."""


class Traces(NamedTuple):
    """One array of shape (n_envs, n_weights) per network. n_weights is 0 where no trace is needed."""

    actor: np.ndarray
    log_std: np.ndarray
    critic: np.ndarray


@kernel
def compute_log_prob_grads(
    learner: LearnerState, transition: Transition, td_error: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Differentiate log pi(a|s) with respect to the outputs of the actor and of the log-std network.

    :param td_error: Its sign is the direction of the update. Components for which `exceeds_bound` holds are zeroed.
    :return: The gradient for mu(s), the gradient for log_std(s), and log(pi(a|s) / beta(a|s)) for the behaviour
        policy beta = N(mu(s), noise_std^2).
    """
    hyperparams = learner.dials[0]
    mean, log_std = mean_action(learner, transition.here), forward(learner.log_std, transition.here)
    grad_mean, grad_log_std, log_ratio = learner.work.grad_mean, learner.work.grad_log_std[: len(log_std)], 0.0
    fill(grad_log_std, 0.0)
    for axis in range(len(mean)):
        clipped_log_std = get_clipped_log_std(log_std, axis)
        relative_std = np.exp(clipped_log_std)
        std = hyperparams.noise_std * relative_std
        z = (transition.action[axis] - mean[axis]) / std
        grad_mean[axis] = 0.0 if exceeds_bound(learner, mean[axis], td_error * z) else z / std
        grad_log_std[min(axis, len(log_std) - 1)] += z * z - 1
        log_ratio += 0.5 * z * z * (relative_std * relative_std - 1) - clipped_log_std
    low, high = LOG_STD_RANGE if hyperparams.samples_learned_std else OFF_POLICY_LOG_STD_RANGE
    for axis in range(len(log_std)):
        if exceeds_bound(learner, log_std[axis], td_error * grad_log_std[axis], low, high):
            grad_log_std[axis] = 0.0
    return grad_mean, grad_log_std, log_ratio


@kernel
def _update_trace(
    network: Network,
    slot: int,
    cotangent: np.ndarray,
    trace: np.ndarray,
    decay: float,
    rho: float,
    target: np.ndarray,
    scale: float,
) -> float:
    """Compute trace = rho (step_scale J cotangent + decay trace), then target += scale trace.

    :param trace: Shape (n_weights,), or empty if `decay` is 0, which makes the update sparse.
    :return: The step scale of `backward`.
    """
    step_scale = backward(network, slot, cotangent)
    step_along_trace(network, slot, trace, rho * decay, rho * step_scale, target, scale)
    return step_scale


@kernel
def _reset_traces(traces: Traces, env_index: int) -> None:
    for trace in (traces.actor, traces.log_std, traces.critic):
        fill(trace[env_index], 0.0)


class ActorCriticRule(NamedTuple):
    """Actor-critic with traces (Degris, Pilarski and Sutton 2012) and Off-PAC (Degris, White and Sutton 2012).

    With rho = pi(a|s) / beta(a|s) off-policy and 1 on-policy::

        delta = r + gamma V(s') - V(s)
        e_v = rho (phi(s) + gamma lambda e_v)
        v += alpha_v (delta e_v - gamma (1 - lambda) (u . e_v) phi(s'))
        u += alpha_u (delta e_v - (u . phi(s)) phi(s))
        e_theta = rho (grad log pi(a|s) + gamma lambda e_theta)
        theta += alpha_theta delta e_theta
    """

    traces: Traces
    trace_decay: float
    off_policy: bool
    max_importance_ratio: float
    u: np.ndarray
    """The secondary weights of GTD(lambda). If empty, the critic is TD(lambda)."""

    def update(self, learner: LearnerState, transition: Transition) -> None:
        """Update the traces, the critic and the policy from one transition."""
        actor, log_std, critic, hyperparams = learner.actor, learner.log_std, learner.critic, learner.dials[0]
        traces, slot, next_slot, env_index = self.traces, transition.here, transition.next_slot, transition.env_index
        delta = state_td_error(learner, transition)
        grad_mean, grad_log_std, log_ratio = compute_log_prob_grads(learner, transition, delta)
        if not accept(learner, transition, delta):
            return
        rho = min(np.exp(log_ratio), self.max_importance_ratio) if self.off_policy else 1.0
        decay = hyperparams.gamma * self.trace_decay

        e_v, vf_lr, correction_lr = traces.critic[env_index], hyperparams.vf_rate, hyperparams.correction_rate
        if len(self.u):  # both need the critic's old weights
            expected_delta = jvp(critic, slot, self.u)[0]
            backward(critic, next_slot, learner.one)
        step_scale = _update_trace(critic, slot, learner.one, e_v, decay, rho, critic.weights, vf_lr * delta)
        if len(self.u):
            correction = transition.discount * (1 - self.trace_decay) * dot(self.u, e_v)
            add_gradient(critic, next_slot, critic.weights, -vf_lr * correction)
            add_scaled(self.u, correction_lr * delta, e_v)
            add_gradient(critic, slot, self.u, -correction_lr * step_scale * expected_delta)

        actor_step = compute_actor_lr(learner) * delta
        _update_trace(actor, slot, grad_mean, traces.actor[env_index], decay, rho, actor.weights, actor_step)
        _update_trace(log_std, slot, grad_log_std, traces.log_std[env_index], decay, rho, log_std.weights, actor_step)
        if transition.done:
            _reset_traces(traces, env_index)


class ReinforceRule(NamedTuple):
    """REINFORCE with a baseline (Williams 1992), applied at the end of each episode::

        v += alpha_v sum_t (G_t - V(s_t)) phi(s_t)
        theta += alpha_theta sum_t (G_t - V(s_t)) grad log pi(a_t|s_t)

    G_t - V(s_t) is the discounted sum of the TD errors from t on. Each sum therefore equals sum_t delta_t e_t for a
    trace e with decay gamma, and the episode need not be stored. `normalize_steps` divides both sums by the episode's
    length.
    """

    traces: Traces
    accumulated_grads: Traces
    episode_lengths: np.ndarray

    def update(self, learner: LearnerState, transition: Transition) -> None:
        """Accumulate the gradients of one transition, and apply them if it ends the episode."""
        actor, log_std, critic, gamma = learner.actor, learner.log_std, learner.critic, learner.dials[0].gamma
        traces, grads, slot, index = self.traces, self.accumulated_grads, transition.here, transition.env_index
        delta = state_td_error(learner, transition)
        grad_mean, grad_log_std, _ = compute_log_prob_grads(learner, transition, delta)
        if not accept(learner, transition, delta):
            return
        _update_trace(critic, slot, learner.one, traces.critic[index], gamma, 1.0, grads.critic[index], delta)
        _update_trace(actor, slot, grad_mean, traces.actor[index], gamma, 1.0, grads.actor[index], delta)
        _update_trace(log_std, slot, grad_log_std, traces.log_std[index], gamma, 1.0, grads.log_std[index], delta)
        self.episode_lengths[index] += 1
        if transition.done:
            step_scale = 1 / self.episode_lengths[index] if actor.normalize_steps else 1.0
            add_scaled(critic.weights, step_scale * learner.dials[0].vf_rate, grads.critic[index])
            add_scaled(actor.weights, step_scale * compute_actor_lr(learner), grads.actor[index])
            add_scaled(log_std.weights, step_scale * compute_actor_lr(learner), grads.log_std[index])
            self.episode_lengths[index] = 0
            _reset_traces(traces, index)
            _reset_traces(grads, index)
