"""One minibatch update: Lillicrap et al. 2016, algorithm 1, with the changes of Fujimoto et al. 2018 as options.

It is written once over an array namespace `xp`, NumPy or torch, and never reads an array's value on the host.
Arrays have the shape (batch_size, ...).
"""

import functools
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from sb3_dpg.buffers.sampling import ReplayBatch
from sb3_dpg.common.errors import MAX_TD_ERROR_RATIO, TD_ERROR_CLIP
from sb3_dpg.common.observations import as_dict, from_dict
from sb3_dpg.deep.normalization import NormMode, compute_reward_scale

Array = Any
"""A NumPy array or a tensor. A scalar is a float or a 0-dimensional tensor."""

MAX_ABS_LOGIT = 1e6
"""An actor whose output before tanh exceeds this has diverged."""


class Network(Protocol):
    """An actor or a critic ensemble, with its optimizer and target network if it is trained."""

    def forward(self, inputs: Any, actions: Array | None, mode: NormMode) -> Array:
        """Return the Q-values, shape (batch_size, n_critics), or the logits, shape (batch_size, action_dim)."""

    def compute_q_and_dq_da(self, inputs: Any, actions: Array) -> tuple[Array, Array]:
        """Return the first critic's Q-values, shape (batch_size, 1), and their gradient with respect to `actions`."""

    def check_bounded(self, values: Array, limit: Array) -> None:
        """Report this network as diverged, and change no more weights, unless all `values` are within `limit`."""

    def backward_and_step(self, grad_output: Array, tau: float) -> None:
        """Backpropagate, take one optimizer step and Polyak-update the target network.

        :param grad_output: Gradient of the loss with respect to the output of the last `forward` in TRAIN mode.
        :param tau: Polyak coefficient; 0 skips the target update.
        """


class Networks(NamedTuple):
    actor: Network
    critic: Network
    actor_target: Network
    critic_target: Network


class Operations(Protocol):
    """What the update needs from a back end."""

    xp: ModuleType
    policy: Any
    networks: Networks

    def to_scalar(self, value: Array) -> Array:
        """Return a 0-dimensional array in the form that is fastest to compute with."""

    def as_array(self, tensor: torch.Tensor) -> Array:
        """Return one of the policy's buffers, for reading, in the namespace `xp`."""

    def fill_buffer(self, tensor: torch.Tensor, value: Array) -> None:
        """Write a scalar to one of the policy's buffers."""

    def update_running_stats(self, running_stats: torch.Tensor, columns: list[Array], is_frozen: bool) -> None:
        """Apply `update_recent_stats`. `columns` have shape (batch_size, n) and are concatenated."""

    def shift_images(self, images: Array, offsets: Array) -> Array:
        """Return `images` (batch_size, C, H, W) cropped at `offsets` (2, batch_size), with the edges repeated."""

    def prepare_inputs(self, batch: ReplayBatch) -> tuple[Any, Any]:
        """Return the preprocessed observations and next observations, as the networks take them."""

    def update_target_buffers(self, tau: float) -> None:
        """Polyak-update the targets' batch-norm statistics, and copy the trained networks' other buffers to them."""


class UpdateInputs(NamedTuple):
    """The values that differ between updates. All randomness is drawn on the host, from the model's generator."""

    batch: ReplayBatch
    target_noise: Array | None
    """Clipped target policy smoothing noise, shape (batch_size, action_dim)."""
    shift_offsets: tuple[dict[Any, Array], dict[Any, Array]] | None
    """Random shifts of the observations and of the next observations, by image key."""
    max_abs_reward: Array
    """The maximum over earlier batches, and at least 1."""
    bc_coefficient: Array | None = None
    """The coefficient of the behavior cloning term during and after `pretrain`, otherwise None."""
    bc_actions: Array | None = None
    """The actions that this term clones, shape (batch_size, action_dim)."""


class UpdateConfig(NamedTuple):
    """The options of one update."""

    update_actor: bool
    update_running_stats: bool
    actor_tau: float
    critic_tau: float
    target_mode: NormMode
    shares_batch_stats: bool
    """The target critic normalizes the next observations with the statistics of the batch's observations."""
    target_stats_tau: float
    pessimism: float
    saturation_penalty: float
    reward_size: float | None


def combine_q_values(xp: ModuleType, q_values: Array, pessimism: Array) -> Array:
    """Reduce the shape (batch_size, n_critics) to a value from the mean to the minimum, as `pessimism` goes to 1."""
    columns = list(q_values.T)
    minimum = functools.reduce(xp.minimum, columns)
    if len(columns) == 1:
        return minimum
    return minimum + (1 - pessimism) * (functools.reduce(xp.add, columns) / len(columns) - minimum)


def get_divergence_limit(max_abs_reward: Array) -> Array:
    """Return the magnitude of a TD error above which the critic has diverged."""
    return (MAX_TD_ERROR_RATIO * max_abs_reward).clip(None, 1e18)


class ActorCriticUpdate:
    """The update of `DeepAlgorithm`. Subclass it, and set the algorithm's `update_class`, to change an equation."""

    backend_class: ClassVar[type | None] = None
    """None selects the fastest back end for the policy."""

    def __init__(self, backend: Operations, config: UpdateConfig) -> None:
        self.backend, self.config, self.xp = backend, config, backend.xp

    def __call__(self, inputs: UpdateInputs) -> dict[str, Array]:
        """Update the critic and, if `config.update_actor`, the actor. Return their losses and `max_abs_reward`."""
        backend, config, xp = self.backend, self.config, self.xp
        actor, critic, actor_target, critic_target = backend.networks
        batch = self.preprocess_batch(inputs)
        obs, next_obs = backend.prepare_inputs(batch)
        max_abs_reward = xp.maximum(abs(batch.rewards).max(), inputs.max_abs_reward)

        critic_target_mode = self.record_target_stats(obs, batch.actions)
        next_actions = xp.tanh(actor_target.forward(next_obs, None, config.target_mode))
        if inputs.target_noise is not None:
            next_actions = (next_actions + inputs.target_noise).clip(-1, 1)
        td_target = self.compute_td_target(batch, critic_target.forward(next_obs, next_actions, critic_target_mode))
        td_errors = critic.forward(obs, batch.actions, NormMode.TRAIN) - td_target[:, None]
        critic.check_bounded(td_errors, get_divergence_limit(max_abs_reward))
        if inputs.bc_coefficient is not None:
            td_errors = self.clip_td_errors(inputs.bc_coefficient, td_errors)
        critic_loss, grad_q = self.compute_critic_loss(td_errors)
        critic.backward_and_step(grad_q, config.critic_tau)
        stats = {"critic_loss": critic_loss, "max_abs_reward": max_abs_reward}

        if config.update_actor:
            logits = actor.forward(obs, None, NormMode.TRAIN)
            actor.check_bounded(logits, MAX_ABS_LOGIT)
            actions = xp.tanh(logits)
            q_values, dq_da = critic.compute_q_and_dq_da(obs, actions)
            if inputs.bc_coefficient is not None:
                dq_da = dq_da - self.compute_bc_weight(inputs.bc_coefficient, dq_da) * (actions - inputs.bc_actions)
            stats["actor_loss"], grad_logits = self.compute_actor_loss(logits, actions, q_values, dq_da, td_errors)
            actor.backward_and_step(grad_logits, config.actor_tau)
        backend.update_target_buffers(config.target_stats_tau)
        return stats

    def record_target_stats(self, obs: Any, actions: Array) -> NormMode:
        """Apply `config.shares_batch_stats`, and return the mode of the target critic's next pass."""
        if not self.config.shares_batch_stats:
            return self.config.target_mode
        self.backend.networks.critic_target.forward(obs, actions, NormMode.RECORD_STATS)
        return NormMode.RECORDED_STATS

    def compute_td_target(self, batch: ReplayBatch, next_q_values: Array) -> Array:
        """Return r + discount * Q'(s', a'), shape (batch_size,), from `next_q_values` (batch_size, n_critics)."""
        return batch.rewards + batch.discounts * combine_q_values(self.xp, next_q_values, self.config.pessimism)

    def compute_critic_loss(self, td_errors: Array) -> tuple[Array, Array]:
        """Return the sum of the critics' mean squared errors, and its gradient with respect to the Q-values.

        :param td_errors: Q(s, a) minus the TD target, shape (batch_size, n_critics).
        """
        return (td_errors * td_errors).sum() / len(td_errors), td_errors * (2 / len(td_errors))

    def compute_actor_loss(
        self, logits: Array, actions: Array, q_values: Array, dq_da: Array, td_errors: Array
    ) -> tuple[Array, Array]:
        """Return -mean(Q(s, mu(s))), and the gradient of that plus the saturation penalty with respect to `logits`.

        :param logits: The actor's output before tanh, shape (batch_size, action_dim), as are `actions` and `dq_da`.
        """
        penalty = self.config.saturation_penalty * self.backend.to_scalar(abs(td_errors).mean())
        grad_logits = (actions * actions - 1) * dq_da + 2 * penalty * logits
        return q_values.sum() / -len(logits), grad_logits / len(logits)

    def clip_td_errors(self, bc_coefficient: Array, td_errors: Array) -> Array:
        """Return `td_errors` clipped as `TD_ERROR_CLIP` describes, which gives the gradient of a Huber loss."""
        limit = self.backend.to_scalar(TD_ERROR_CLIP * (1 + 1 / bc_coefficient) * abs(td_errors).mean())
        return td_errors.clip(-limit, limit)

    def compute_bc_weight(self, bc_coefficient: Array, dq_da: Array) -> Array:
        """Return the weight of the term |mu(s) - a|^2 / 2 that TD3+BC (Fujimoto and Gu 2021) subtracts from Q.

        It is proportional to the root mean square of dQ/da, where the paper uses the mean of |Q|. The two terms then
        balance at a distance of 1 / `bc_coefficient` from the data, whatever the rewards' scale and offset.
        """
        # An exact 0, as from a critic whose units are all inactive, would also disable the cloning.
        return self.backend.to_scalar(bc_coefficient * ((dq_da * dq_da).mean() ** 0.5 + 1e-12))

    def preprocess_batch(self, inputs: UpdateInputs) -> ReplayBatch:
        """Update the running statistics, and return the batch with its rewards scaled and its images shifted."""
        backend, config, batch, policy = self.backend, self.config, inputs.batch, self.backend.policy
        preprocessor, obs = policy.actor.preprocessor, as_dict(batch.observations)
        # The statistics come from training batches, so they also cover loaded buffers and relabelled goals.
        is_frozen = not config.update_running_stats
        if policy.normalize_observations and preprocessor.columns:
            columns = [obs[key].reshape(len(obs[key]), -1) for key in preprocessor.columns]
            backend.update_running_stats(preprocessor.running_stats, columns, is_frozen)
        reward_scale = policy.critic.reward_scaler.scale
        if config.reward_size is None:
            backend.fill_buffer(reward_scale, 1)
        else:
            backend.update_running_stats(policy.reward_stats, [batch.rewards[:, None]], is_frozen)
            scale = backend.to_scalar(compute_reward_scale(backend.as_array(policy.reward_stats), config.reward_size))
            backend.fill_buffer(reward_scale, scale)
            batch = batch._replace(rewards=batch.rewards * scale)
        if inputs.shift_offsets is not None:
            obs, next_obs = map(self._shift, (batch.observations, batch.next_observations), inputs.shift_offsets)
            batch = batch._replace(observations=obs, next_observations=next_obs)
        return batch

    def _shift(self, observations: Any, offsets: dict[Any, Array]) -> Any:
        arrays = as_dict(observations)
        arrays = arrays | {key: self.backend.shift_images(arrays[key], offsets[key]) for key in offsets}
        return from_dict(arrays)
