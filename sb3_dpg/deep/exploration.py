"""The actions that the deep family takes while it trains."""

import abc
from typing import Any

import numpy as np
from stable_baselines3.common.noise import ActionNoise

from sb3_dpg.common.noise import sample_noise
from sb3_dpg.common.observations import as_dict
from sb3_dpg.common.pretraining import EXPLORATION_GAIN, PretrainableAlgorithm
from sb3_dpg.deep import calibration
from sb3_dpg.deep.inference import Predictor
from sb3_dpg.deep.policies import MlpPolicy


class DeepExplorer(PretrainableAlgorithm):
    """Selects the actions of `DeepAlgorithm`: random ones in the warm-up, and then the actor's plus noise."""

    _prefetched_actions: dict[str, Any] | None = None
    """On a GPU, the next step's actions and their observations. They predate the latest updates, so they are saved."""
    policy: MlpPolicy
    _initial_checksums: list[int] | None = None
    """The result of `calibration.compute_checksums` at construction."""

    @abc.abstractmethod
    def _advance_noise(self, noise: np.ndarray) -> None:
        """Advance the exploration noise, shape (n_envs, action_dim), by one step in place. Episodes start at 0."""

    def _get_noise_std(self) -> float:
        """Return the stationary standard deviation of the noise of `_advance_noise`, which pretraining reduces."""
        return 0.3

    def _get_noise(self) -> np.ndarray:
        return self._per_env("noise", len(self.policy.action_bounds.low), dtype=np.float64)

    def get_state_arrays(self) -> dict[str, np.ndarray]:
        """Return the live state arrays by name, including the exploration noise, which is allocated on demand."""
        self._get_noise()
        return super().get_state_arrays()

    def _on_episode_end(self, env_index: int) -> None:
        super()._on_episode_end(env_index)
        self._get_noise()[env_index] = 0

    def _compute_policy_actions(self, n_envs: int) -> np.ndarray:
        prefetched = vars(self).pop("_prefetched_actions", None)
        if self.is_prediction_overridden():
            return self._predict_with_overrides()
        if prefetched and all(map(np.array_equal, prefetched["observations"], as_dict(self._last_obs).values())):
            return prefetched["actions"]
        return self._get_predictor().predict(self._get_exploration_obs(), n_envs)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        noise = self._get_noise()
        if self.num_timesteps < learning_starts:
            actions = self._rng.uniform(-1, 1, noise.shape)
        else:
            if action_noise is None:
                self._advance_noise(noise)
                if self._behavior_std and (noise_std := self._get_noise_std()):
                    noise = noise * min(EXPLORATION_GAIN * self._get_decayed_behavior_std() / noise_std, 1)
            else:
                sample_noise(action_noise, self._rng, noise)
            actions = (self._compute_policy_actions(n_envs) + noise).clip(-1, 1)
        return self.policy.unscale_actions(actions), actions

    def _get_predictor(self) -> Predictor:
        """Return the policy's predictor, which needs no new validation while the back end needs none."""
        context = self._learn_context
        predictor = context.cached_predictor or self.policy.get_predictor()
        if context.cached_backend is not None:
            context.cached_predictor = predictor
        return predictor

    def _get_exploration_obs(self) -> Any:
        if self._n_updates:
            return self._last_obs
        return calibration.get_initial_exploration_obs(self.policy, self._initial_checksums, self._last_obs)
