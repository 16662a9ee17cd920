"""Pretraining in the deep family: ordinary updates from the replay buffer, with a behavior cloning term."""

import copy
from collections.abc import Generator

import numpy as np
import torch

from sb3_dpg.buffers.dataset import Transitions
from sb3_dpg.buffers.sampling import ReplayBatch
from sb3_dpg.common.pretraining import split_steps
from sb3_dpg.deep.inference import Predictor, make_predictor
from sb3_dpg.deep.learner import DeepLearner

_UPDATES_PER_CHUNK = 100
_STATE_PREFIX = "behavior/"
_MIN_ONLINE_DEPARTURE = 0.25
"""The initial distance of the actor from the pretrained one, as a fraction of the latter's distance from the data."""


class DeepPretrainer(DeepLearner):
    """A `DeepLearner` that implements `pretrain`."""

    _transient_attributes = (*DeepLearner._transient_attributes, "_pretrained_predictor")
    _pretrained_predictor: Predictor | None = None

    def _run_pretraining(self, transitions: Transitions, gradient_steps: int) -> Generator[int]:
        self._on_learn_start(from_reset=False)
        self._update_behavior_std(transitions)
        try:
            for _, n_updates in split_steps(gradient_steps, _UPDATES_PER_CHUNK):
                self.train(n_updates, self.batch_size)
                self._update_behavior_std(transitions)
                # The sampling noise of a batch's statistics would exceed the dataset's action noise.
                if n_updates == _UPDATES_PER_CHUNK and self._has_batch_norm:
                    self._is_batch_norm_frozen = True
                yield n_updates
        finally:  # an interrupted call also leaves a constrained model
            self._pretrained_predictor = None
            for name, tensor in self._list_actor_tensors(self.actor):
                self._state_arrays[name] = tensor.numpy(force=True).copy()

    @staticmethod
    def _list_actor_tensors(actor: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
        return [(_STATE_PREFIX + name, tensor) for name, tensor in (*actor.named_parameters(), *actor.named_buffers())]

    def _get_bc_coefficient(self) -> np.ndarray | None:
        std = self._get_decayed_behavior_std()
        if not self._learn_context.is_pretraining:  # the cloned actor has already departed from the data
            std = max(std - self._behavior_std, _MIN_ONLINE_DEPARTURE * self._behavior_std)
        return np.array(self._bc_weight / std, np.float32) if std < np.inf else None

    def _compute_bc_actions(self, batch: ReplayBatch) -> np.ndarray:
        if self._learn_context.is_pretraining:
            return batch.actions
        # Cloning the buffer's online actions would make the actor keep any mistake that it has once made.
        if self._pretrained_predictor is None:
            actor = copy.deepcopy(self.actor, {id(self.actor.optimizer): None})
            for name, tensor in self._list_actor_tensors(actor):
                tensor.detach().copy_(torch.tensor(self._state_arrays[name]))
            self._pretrained_predictor = make_predictor(actor)
        return self._pretrained_predictor.predict(batch.observations, len(batch.actions))
