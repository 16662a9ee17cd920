"""Compatible off-policy deterministic actor-critic (Silver et al. 2014, section 4.3)."""

from typing import NamedTuple

import numpy as np

from sb3_dpg.jit.compilation import kernel
from sb3_dpg.online.agent import (
    LearnerState,
    Transition,
    accept,
    apply_dpg_step,
    clip_td_error,
    compute_actor_lr,
    compute_offset_step_scale,
    exceeds_bound,
    mean_action,
    state_td_error,
)
from sb3_dpg.online.network import Network, add_gradient, backward, jvp
from sb3_dpg.online.traces import step_along_trace
from sb3_dpg.online.vector_ops import add_scaled, copy_into, dot, fill, subtract_into


class CopdacRule(NamedTuple):
    """COPDAC-Q (eq. 19-22) and COPDAC-GQ (eq. 23-27), with eligibility traces.

    The critic is Q(s, a) = f . w + V(s), with the compatible features f = J (a - mu(s)). As f(s', mu(s')) = 0,
    Q(s', mu(s')) = V(s') and GQ's correction to w is zero::

        delta = r + gamma V(s') - Q(s, a)
        e_w = f + gamma lambda e_w
        e_v = phi(s) + gamma lambda e_v
        theta += alpha_theta J J^T w
        w += alpha_w delta e_w
        v += alpha_v (delta e_v - gamma (1 - lambda) phi(s') e_delta)
        u_w += alpha_u (delta e_w - expected_delta f)
        u_v += alpha_u (delta e_v - expected_delta phi(s))

    where expected_delta = f . u_w + phi(s) . u_v, and e_delta = expected_delta + gamma lambda e_delta is the inner
    product of u and the traces in GQ(lambda) (Maei and Sutton 2010), accumulated with each step's u. The paper has
    lambda = 0. COPDAC-Q has no u, and the paper's COPDAC-GQ has no u_v.
    """

    w: np.ndarray
    natural: bool
    """Use the natural gradient step theta += alpha_theta w."""
    u_w: np.ndarray
    """Empty for COPDAC-Q."""
    u_v: np.ndarray
    """Empty unless gq_rule="full"."""

    trace_decay: float
    e_w: np.ndarray
    """Shape (n_envs, n_weights), as is `e_v`. Both have zero columns if `trace_decay` is 0, as does `e_delta`."""
    e_v: np.ndarray
    e_delta: np.ndarray
    """Shape (n_envs, 1)."""
    action_penalty: float

    def update(self, learner: LearnerState, transition: Transition) -> None:
        """Update the critic and the actor from one transition."""
        actor, critic, rates = learner.actor, learner.critic, learner.dials[0]
        slot, next_slot, env_index = transition.here, transition.next_slot, transition.env_index
        offset, dq_da = learner.work.action_offset, learner.work.dq_da
        e_w, e_v, e_delta = self.e_w[env_index], self.e_v[env_index], self.e_delta[env_index]
        decay = rates.gamma * self.trace_decay

        mean = mean_action(learner, slot)
        subtract_into(offset, transition.action, mean)
        copy_into(dq_da, jvp(actor, slot, self.w))  # J^T w
        delta = state_td_error(learner, transition) - dot(offset, dq_da)  # eq. 19, 23
        if not accept(learner, transition, delta):
            return
        delta = clip_td_error(learner, delta)
        # After these, `add_gradient` at `slot` adds a multiple of f for the actor and of phi(s) for the critic.
        w_step_scale = backward(actor, slot, offset) * compute_offset_step_scale(learner, dot(offset, offset))
        v_step_scale = backward(critic, slot, learner.one)

        expected_delta = 0.0
        if len(self.u_w):
            expected_delta = dot(offset, jvp(actor, slot, self.u_w))
            if len(self.u_v):
                expected_delta += jvp(critic, slot, self.u_v)[0]
            traced_delta = expected_delta
            if len(e_delta):
                traced_delta = e_delta[0] = expected_delta + decay * e_delta[0]
            backward(critic, next_slot, learner.one)
            correction = -rates.vf_rate * v_step_scale * transition.discount * (1 - self.trace_decay) * traced_delta
            add_gradient(critic, next_slot, critic.weights, correction)  # eq. 26

        step_along_trace(critic, slot, e_v, decay, v_step_scale, critic.weights, rates.vf_rate * delta)  # eq. 22
        if self.natural:
            add_scaled(actor.weights, compute_actor_lr(learner), self.w)  # before w changes
        step_along_trace(actor, slot, e_w, decay, w_step_scale, self.w, rates.qf_rate * delta)  # eq. 21, 25
        _update_secondary_weights(
            critic, slot, e_v, v_step_scale, self.u_v, rates.correction_rate, delta, expected_delta
        )
        _update_secondary_weights(
            actor, slot, e_w, w_step_scale, self.u_w, rates.correction_rate, delta, expected_delta
        )
        if self.natural:
            _project_to_bounds(learner, slot, mean, dq_da)
        else:
            apply_dpg_step(learner, slot, mean, dq_da, self.action_penalty)  # eq. 20, 24
        if transition.done:
            fill(e_w, 0.0)
            fill(e_v, 0.0)
            fill(e_delta, 0.0)


@kernel
def _update_secondary_weights(
    network: Network,
    slot: int,
    trace: np.ndarray,
    step_scale: float,
    u: np.ndarray,
    lr: float,
    delta: float,
    expected_delta: float,
) -> None:
    """Apply eq. 27 to `u`, unless it is empty. An empty `trace` stands for the features at `slot`."""
    if len(u) and len(trace):
        add_scaled(u, lr * delta, trace)
    if len(u):
        add_gradient(network, slot, u, lr * step_scale * ((0.0 if len(trace) else delta) - expected_delta))


@kernel
def _project_to_bounds(learner: LearnerState, slot: int, mean: np.ndarray, dq_da: np.ndarray) -> None:
    """Subtract the component of a natural gradient step that moved mu(s) further outside the action bounds."""
    excess, actor_lr = learner.work.actor_cotangent, compute_actor_lr(learner)
    for axis in range(len(excess)):
        excess[axis] = actor_lr * dq_da[axis] if exceeds_bound(learner, mean[axis], dq_da[axis]) else 0.0
    if dot(excess, excess) > 0:
        add_gradient(learner.actor, slot, learner.actor.weights, -backward(learner.actor, slot, excess))
