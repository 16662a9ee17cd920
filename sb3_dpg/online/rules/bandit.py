"""COPDAC-B and SAC-B (Silver et al. 2014, section 5.1): a least-squares critic and one actor step per batch."""

from typing import NamedTuple

import numpy as np

from sb3_dpg.jit.compilation import kernel, view_kernel
from sb3_dpg.online.agent import (
    LearnerState,
    Transition,
    accept,
    compute_actor_lr,
    encode_observation,
    exceeds_bound,
    mean_action,
)
from sb3_dpg.online.network import Network, add_gradient, backward, forward, jvp
from sb3_dpg.online.rules.stochastic import LOG_STD_RANGE, compute_log_prob_grads
from sb3_dpg.online.vector_ops import add_scaled, copy_into, dot, fill, subtract_into

_RIDGE = 1e-10  # relative to the diagonal; significant only if the design matrix is rank-deficient


@kernel
def _solve_least_squares(design_matrix: np.ndarray, normal_equations: np.ndarray, solution: np.ndarray) -> None:
    """Regress the last column of `design_matrix` on the others, by Gauss-Jordan elimination."""
    size = len(solution)
    for row in range(size):
        fill(normal_equations[row], 0.0)
        for sample in design_matrix:
            for column in range(size + 1):
                normal_equations[row, column] += np.float64(sample[row]) * sample[column]
        normal_equations[row, row] += _RIDGE * normal_equations[row, row] + 1e-300
    for pivot in range(size):
        for row in range(size):
            factor = normal_equations[row, pivot] / normal_equations[pivot, pivot] if row != pivot else 0.0
            for column in range(size + 1):
                normal_equations[row, column] -= factor * normal_equations[pivot, column]
    for row in range(size):
        solution[row] = normal_equations[row, size] / normal_equations[row, row]


@view_kernel
def _append_gradient(network: Network, slot: int, cotangent: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Add J cotangent to the start of `columns`, and return the remaining columns."""
    backward(network, slot, cotangent)
    add_gradient(network, slot, columns, 1.0)
    return columns[len(network.weights) :]


class BanditRule(NamedTuple):
    """Regression of the reward on the compatible features f and the state features, once per batch::

    w, v = argmin sum (r - f . w - phi(s) . v)^2
    theta += alpha_theta mean(J J^T w)    with f = J (a - mu(s))        (COPDAC-B)
    theta += alpha_theta mean(f f^T w)    with f = grad log pi(a|s)     (SAC-B)
    """

    is_stochastic: bool
    coefficients: np.ndarray
    """The concatenation of w and v, shape (n_regressors,)."""
    design_matrix: np.ndarray
    """Rows of (f, phi(s), r), shape (batch_size, n_regressors + 1)."""
    observations: np.ndarray
    """Shape (batch_size, n_inputs)."""
    n_samples: np.ndarray
    """The number of samples in the current batch, shape (1,)."""
    normal_equations: np.ndarray
    """Work array, shape (n_regressors, n_regressors + 1)."""
    policy_grad: np.ndarray
    """Work array with the shape of w: the actor's weights, then the log-std network's."""

    def update(self, learner: LearnerState, transition: Transition) -> None:
        """Add one transition to the batch. If that completes it, fit the critic and update the policy."""
        slot, row = transition.here, self.design_matrix[self.n_samples[0]]
        fill(row, 0.0)
        if self.is_stochastic:
            grad_mean, grad_log_std, _ = compute_log_prob_grads(learner, transition, 0.0)
            log_std_columns = _append_gradient(learner.actor, slot, grad_mean, row)
            value_columns = _append_gradient(learner.log_std, slot, grad_log_std, log_std_columns)
        else:
            subtract_into(learner.work.action_offset, transition.action, mean_action(learner, slot))
            value_columns = _append_gradient(learner.actor, slot, learner.work.action_offset, row)
        _append_gradient(learner.critic, slot, learner.one, value_columns)
        row[-1] = transition.reward
        if not accept(learner, transition, transition.reward - dot(self.coefficients, row)):
            return
        copy_into(self.observations[self.n_samples[0]], transition.observation)
        self.n_samples[0] = (self.n_samples[0] + 1) % len(self.design_matrix)
        if self.n_samples[0] == 0:
            _solve_least_squares(self.design_matrix, self.normal_equations, self.coefficients)
            _update_policy(self, learner)


@kernel
def _add_bounded_step(
    learner: LearnerState,
    network: Network,
    slot: int,
    outputs: np.ndarray,
    low: float,
    high: float,
    step: float,
    direction: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Add `step * direction` to a linear network's `gradient`, except for the outputs for which `exceeds_bound`."""
    output_changes = jvp(network, slot, direction)
    for axis in range(len(outputs)):
        if not exceeds_bound(learner, outputs[axis], step * output_changes[axis], low, high):
            for index in range(axis, len(network.weights), len(outputs)):
                gradient[index] += step * direction[index]


@kernel
def _update_policy(rule: BanditRule, learner: LearnerState) -> None:
    """Take one step along the batch mean of the policy gradient."""
    actor, slot, batch_size = learner.actor, learner.scratch_slot, len(rule.design_matrix)
    policy_grad, cotangent = rule.policy_grad, learner.work.actor_cotangent
    n_actor_weights = len(actor.weights)
    log_std_grad = policy_grad[n_actor_weights:]
    fill(policy_grad, 0.0)
    for index in range(batch_size):
        encode_observation(learner, rule.observations[index], slot)
        mean, f = mean_action(learner, slot), rule.design_matrix[index, : len(policy_grad)]
        if rule.is_stochastic:
            step = backward(learner.critic, slot, learner.one) * dot(f, rule.coefficients)
            log_std, (low, high) = forward(learner.log_std, slot), LOG_STD_RANGE
            _add_bounded_step(learner, actor, slot, mean, -1.0, 1.0, step, f, policy_grad)
            _add_bounded_step(
                learner, learner.log_std, slot, log_std, low, high, step, f[n_actor_weights:], log_std_grad
            )
        else:
            dq_da = jvp(actor, slot, rule.coefficients)
            for axis in range(len(cotangent)):
                cotangent[axis] = 0.0 if exceeds_bound(learner, mean[axis], dq_da[axis]) else dq_da[axis]
            add_gradient(actor, slot, policy_grad, backward(actor, slot, cotangent))
    scale = compute_actor_lr(learner) / batch_size
    add_scaled(actor.weights, scale, policy_grad[:n_actor_weights])
    add_scaled(learner.log_std.weights, scale, log_std_grad)
