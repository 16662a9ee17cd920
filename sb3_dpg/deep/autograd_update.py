"""The deep update in ordinary torch, for research: each loss is a scalar that autograd differentiates."""

from typing import Any, ClassVar

import torch

from sb3_dpg.buffers.sampling import ReplayBatch
from sb3_dpg.deep.backends.differentiable import DifferentiableBackend
from sb3_dpg.deep.normalization import NormMode
from sb3_dpg.deep.update import (
    MAX_ABS_LOGIT,
    ActorCriticUpdate,
    UpdateConfig,
    UpdateInputs,
    combine_q_values,
    get_divergence_limit,
)


class AutogradUpdate:
    """Computes what `ActorCriticUpdate` does. Override any of the three `compute_` methods, and set `update_class`.

    Batches hold tensors. Actions are in [-1, 1], and rewards and Q-values are scaled by the algorithm's `reward_size`.
    The critic's loss trains only the critic, and the actor's loss only the actor. A shared features extractor runs
    again after the critic's step, where `ActorCriticUpdate` reuses its output.
    """

    backend_class: ClassVar[type] = DifferentiableBackend

    def __init__(self, backend: DifferentiableBackend, config: UpdateConfig) -> None:
        self.backend, self.config, self.policy = backend, config, backend.policy
        self.networks: Any = backend.networks
        self.target_noise: torch.Tensor | float = 0.0
        self._critic_target_mode = config.target_mode

    def compute_td_target(self, batch: ReplayBatch) -> torch.Tensor:
        """Return the TD target, shape (batch_size,). It is computed without gradients."""
        next_actions = (self.actor_target(batch.next_observations) + self.target_noise).clamp(-1, 1)
        next_q_values = self.critic_target(batch.next_observations, next_actions)
        return batch.rewards + batch.discounts * combine_q_values(torch, next_q_values, self.config.pessimism)

    def compute_critic_loss(self, batch: ReplayBatch, q_values: torch.Tensor, td_target: torch.Tensor) -> torch.Tensor:
        """Return the critic's loss. `q_values` and `td_target` have shape (batch_size, n_critics)."""
        return (q_values - td_target).square().mean(0).sum()

    def compute_actor_loss(self, batch: ReplayBatch, actions: torch.Tensor) -> torch.Tensor:
        """Return the actor's loss. `actions` is its output for `batch.observations`."""
        return -self.critic(batch.observations, actions)[:, 0].mean()

    def actor(self, observations: Any) -> torch.Tensor:
        """Return differentiable actions, shape (batch_size, action_dim)."""
        return self.networks.actor.evaluate(observations, None, NormMode.BATCH_STATS).tanh()

    def critic(self, observations: Any, actions: torch.Tensor) -> torch.Tensor:
        """Return differentiable Q-values, shape (batch_size, n_critics)."""
        return self.networks.critic.evaluate(observations, actions, self.backend.config.dq_da_mode)

    def actor_target(self, observations: Any) -> torch.Tensor:
        """Return the target actor's actions, shape (batch_size, action_dim)."""
        return self.networks.actor_target.evaluate(observations, None, self.config.target_mode).tanh()

    def critic_target(self, observations: Any, actions: torch.Tensor) -> torch.Tensor:
        """Return the target critics' Q-values, shape (batch_size, n_critics)."""
        return self.networks.critic_target.evaluate(observations, actions, self._critic_target_mode)

    @torch.enable_grad()
    def __call__(self, inputs: UpdateInputs) -> dict[str, Any]:
        """Update the critic and, if `config.update_actor`, the actor. Return their losses and `max_abs_reward`."""
        backend, config, (actor, critic, _, _) = self.backend, self.config, self.networks
        builtin_update = ActorCriticUpdate(backend, config)
        batch = backend.convert_batch(builtin_update.preprocess_batch(inputs))
        max_abs_reward = batch.rewards.abs().max().clamp(min=float(inputs.max_abs_reward))
        bc_coefficient = None if inputs.bc_coefficient is None else float(inputs.bc_coefficient)
        if inputs.target_noise is not None:
            self.target_noise = torch.as_tensor(inputs.target_noise, device=batch.actions.device)

        with torch.no_grad():
            self._critic_target_mode = builtin_update.record_target_stats(batch.observations, batch.actions)
            td_target = self.compute_td_target(batch)
        if td_target.shape != batch.rewards.shape:  # broadcasting would give a wrong loss without an error
            raise ValueError(
                f"compute_td_target must return shape {tuple(batch.rewards.shape)}, got shape {tuple(td_target.shape)}"
            )
        q_values = critic.evaluate(batch.observations, batch.actions, NormMode.TRAIN)
        td_target = td_target[:, None].expand_as(q_values)
        td_errors = q_values.detach() - td_target
        critic.check_bounded(td_errors, get_divergence_limit(max_abs_reward))
        if bc_coefficient is not None:
            td_errors = builtin_update.clip_td_errors(bc_coefficient, td_errors)
            td_target = q_values.detach() - td_errors
        critic_loss = self.compute_critic_loss(batch, q_values, td_target)
        critic.backward_and_step(critic_loss, config.critic_tau)
        stats = {"critic_loss": critic_loss.detach(), "max_abs_reward": max_abs_reward}

        if config.update_actor:
            logits = actor.evaluate(batch.observations, None, NormMode.TRAIN)
            actor.check_bounded(logits.detach(), MAX_ABS_LOGIT)
            actor_loss = self.compute_actor_loss(batch, actions := logits.tanh())
            penalties = config.saturation_penalty * td_errors.abs().mean() * logits.square()
            if bc_coefficient is not None:
                probe = actions.detach().requires_grad_()
                (dq_da,) = torch.autograd.grad(self.critic(batch.observations, probe)[:, 0].sum(), probe)
                bc_weight = builtin_update.compute_bc_weight(bc_coefficient, dq_da)
                bc_actions = torch.as_tensor(inputs.bc_actions).to(actions)
                penalties = penalties + bc_weight * (actions - bc_actions).square() / 2
            actor.backward_and_step(actor_loss + penalties.sum(1).mean(), config.actor_tau)
            stats["actor_loss"] = actor_loss.detach()
        backend.update_target_buffers(config.target_stats_tau)
        return stats
