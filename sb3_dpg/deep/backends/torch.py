"""The back end for any module and optimizer on an accelerator: the update runs eagerly on tensors."""

import operator
from typing import Any

import torch
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dpg.buffers import device_storage
from sb3_dpg.buffers.device_storage import DeviceSample, DeviceStorage
from sb3_dpg.buffers.replay import DPGReplayBuffer
from sb3_dpg.buffers.sampling import ReplayBatch, SampleIndices
from sb3_dpg.buffers.storage import HostStorage
from sb3_dpg.common.running_stats import COUNT, MAX_RECENT_COUNT, MEAN, VARIANCE
from sb3_dpg.deep.backends.autograd import AutogradNetwork, NetworkInputs
from sb3_dpg.deep.backends.base import Backend, BackendConfig
from sb3_dpg.deep.backends.staging import StagingBuffer, list_leaves
from sb3_dpg.deep.update import ActorCriticUpdate, Array, Networks, UpdateInputs

_get_shape_and_dtype = operator.attrgetter("shape", "dtype")


class TorchBackend(Backend):
    """Implements `update.Operations` in torch."""

    xp = torch

    def __init__(self, policy: Any, config: BackendConfig) -> None:
        super().__init__(policy, config)
        self._device = policy.actor.device
        self._staging_buffers: dict[Any, StagingBuffer] = {}
        self._host_storage: HostStorage | None = None
        self._device_storage: Any = None
        self.networks = self._build_networks()

    def _build_networks(self) -> Networks:
        share, pairs = self.policy.share_features_extractor, self.policy.get_network_pairs()
        return Networks(*(AutogradNetwork(network, target, self.config, share) for network, target in pairs))

    def gather_batch(self, buffer: DPGReplayBuffer, indices: SampleIndices, normalizer: VecNormalize | None) -> Any:
        storage = buffer.storage
        if storage.is_exposed or normalizer is not None:  # a user's edits and VecNormalize exist on the host only
            return super().gather_batch(buffer, indices, normalizer)
        if storage is not self._host_storage:
            self._host_storage, self._device_storage = storage, None
            self._on_storage_replaced()
            if device_storage.can_mirror(storage, self._device):
                self._device_storage = DeviceStorage(buffer, self.config.batch_size, self._device)
        if self._device_storage is None:
            return super().gather_batch(buffer, indices, normalizer)
        return self._device_storage.prepare_sample(indices)

    def _on_storage_replaced(self) -> None:
        """Drop everything that refers to the previous device storage."""

    def _resolve_batch(self, inputs: UpdateInputs) -> UpdateInputs:
        if isinstance(inputs.batch, DeviceSample):
            return inputs._replace(batch=self._device_storage.gather_batch(inputs.batch))
        return inputs

    def _upload(self, tree: Any) -> StagingBuffer:
        arrays = list_leaves(tree)
        key = tuple(map(_get_shape_and_dtype, arrays))
        if key not in self._staging_buffers:
            self._staging_buffers[key] = StagingBuffer(tree, self._device)
        self._staging_buffers[key].upload(arrays)
        return self._staging_buffers[key]

    def run_update(self, update: ActorCriticUpdate, inputs: UpdateInputs) -> dict[str, float]:
        stats = update(self._resolve_batch(self._upload(inputs).tensors))
        return {name: float(value) for name, value in stats.items()}

    def to_scalar(self, value: Array) -> Array:
        return value

    def as_array(self, tensor: torch.Tensor) -> Array:
        return tensor

    def update_running_stats(self, running_stats: torch.Tensor, columns: list[Array], is_frozen: bool) -> None:
        """Merge the batch's mean and variance at once (Chan et al. 1979), where the CPU adds each sample in turn."""
        values = columns[0].double() if len(columns) == 1 else torch.cat([array.double() for array in columns], 1)
        variance, mean = torch.var_mean(values, 0, correction=0)
        previous = running_stats * (running_stats[VARIANCE] != 0) if is_frozen else running_stats
        count = previous[COUNT].abs() + len(values)
        weight, delta = len(values) / count, mean - previous[MEAN]
        variance = torch.lerp(torch.addcmul(previous[VARIANCE], weight * delta, delta), variance, weight)
        mean, count = torch.addcmul(previous[MEAN], weight, delta), count.clamp(max=MAX_RECENT_COUNT)
        if is_frozen:
            running_stats.copy_(previous.where(previous[COUNT] > 0, torch.stack([-count, mean, variance])))
        else:
            torch.stack([count, mean, variance], out=running_stats)

    def shift_images(self, images: Array, offsets: Array) -> Array:
        for axis, axis_offsets in zip((2, 3), offsets, strict=True):
            size = images.shape[axis]
            indices = (torch.arange(size, device=images.device) + axis_offsets[:, None]).clamp(0, size - 1)
            images = images.gather(axis, indices[:, None].unsqueeze(5 - axis).expand(images.shape))
        return images

    def prepare_inputs(self, batch: ReplayBatch) -> tuple[NetworkInputs, NetworkInputs]:
        preprocess = self.policy.actor.preprocessor
        return NetworkInputs(preprocess(batch.observations), {}), NetworkInputs(preprocess(batch.next_observations), {})
