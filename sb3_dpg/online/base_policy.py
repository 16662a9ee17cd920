"""The base class of the online policies. Its weights are torch tensors, which the kernels access as NumPy views."""

import enum
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_dpg.common import validation
from sb3_dpg.common.activations import IDENTITY
from sb3_dpg.common.errors import MAX_ABS_INPUT, check_memory
from sb3_dpg.common.guard import ModuleGuard
from sb3_dpg.common.observations import as_dict
from sb3_dpg.common.policy import ContinuousPolicy
from sb3_dpg.jit.compilation import bind_kernel
from sb3_dpg.online import steps
from sb3_dpg.online.agent import MAX_ABS_LOG_STD
from sb3_dpg.online.encoder import Scaler
from sb3_dpg.online.export import TorchActor
from sb3_dpg.online.features.feature_map import FeatureMap
from sb3_dpg.online.features.raw import count_monomials
from sb3_dpg.online.network import WEIGHT_OFFSET, WIDTH, Network, make_layout
from sb3_dpg.online.preconditioner import make_preconditioner
from sb3_dpg.serialization import archive

_CRITIC_OUTPUT_WEIGHT_SCALE = 16.0


class NetworkRole(enum.Enum):
    """The purpose of a network. ACTOR and LOG_STD use the actor's features and hidden sizes, CRITIC the critic's."""

    ACTOR = enum.auto()
    LOG_STD = enum.auto()
    CRITIC = enum.auto()


class _NetworkSpec(NamedTuple):
    role: NetworkRole
    count_outputs: Callable[[int], int]
    """Maps action_dim to the output size."""


_NETWORK_SPECS = {
    "actor": _NetworkSpec(role=NetworkRole.ACTOR, count_outputs=lambda action_dim: action_dim),
    "log_std": _NetworkSpec(role=NetworkRole.LOG_STD, count_outputs=lambda action_dim: action_dim),
    "shared_log_std": _NetworkSpec(role=NetworkRole.LOG_STD, count_outputs=lambda _: 1),
    "value": _NetworkSpec(role=NetworkRole.CRITIC, count_outputs=lambda _: 1),
    "action_value": _NetworkSpec(
        role=NetworkRole.CRITIC, count_outputs=lambda action_dim: count_monomials(action_dim, degree=2)
    ),
}
"""The weight vectors that define a network."""

_SHARED_LAYOUTS = {"advantage": "actor", "advantage_correction": "actor", "value_correction": "value"}
"""The weight vectors that are tangents in another network's weight space, and the name of that network."""


class _TensorGuard(ModuleGuard):
    """A guard against replaced or moved tensors only.

    The online kernels ignore hooks and `requires_grad`, and `predict` checks this guard on every call.
    """

    def _compute_fingerprint(self) -> list[Any]:
        return [*map(id, self._list_members()), *map(torch.Tensor.data_ptr, self._tensors)]


class OnlinePolicy(ContinuousPolicy):
    """The base of the online policies. `weights` maps names, such as "actor" and "value", to flat float32 vectors.

    :param weight_names: The algorithm's weight vectors besides the actor's, e.g. ["advantage", "value"].
    :param initial_std: Initial standard deviation of a Gaussian policy, in normalized action units.
    :param observation_scaling: "auto" uses the space's bounds for grid features if the data fills them, and running
        statistics otherwise. "running" always uses running statistics, and "none" never does.
    :param observation_bounds: The (low, high) range of grid features, shape (2, n_inputs); overrides the space's.
    """

    running_stats: torch.Tensor
    use_bounds_mask: torch.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        weight_names: Sequence[str],
        initial_std: float,
        observation_scaling: str,
        observation_bounds: ArrayLike | None,
    ) -> None:
        super().__init__(observation_space, action_space)
        known_names = [*_NETWORK_SPECS, *_SHARED_LAYOUTS]
        self.weight_names = [validation.check_choice("weight_names", name, known_names) for name in weight_names]
        self.initial_std = initial_std
        self.observation_scaling = validation.check_choice(
            "observation_scaling", observation_scaling, ("auto", "running", "none")
        )
        self.observation_bounds = observation_bounds
        self._subclass_kwargs: dict[str, Any] = {}
        self._rng = np.random.default_rng(int(torch.randint(2**62, ())))

    @classmethod
    def load(cls, path: archive.File, device: torch.device | str = "auto", **kwargs: Any) -> Self:
        """Load a policy onto the CPU, where its kernels run. `device` is ignored, and `kwargs` go to the base class."""
        return super().load(path, "cpu", **kwargs)

    def _build_networks(
        self,
        actor_features: FeatureMap,
        critic_features: FeatureMap,
        actor_arch: Sequence[int] = (),
        critic_arch: Sequence[int] = (),
        activation: int = IDENTITY,
        layer_norm: bool = False,
    ) -> None:
        self.actor_features, self.critic_features, self._activation = actor_features, critic_features, activation
        self._layer_norm = layer_norm
        if layer_norm:  # the norms have no weights, so a state dict from a network without them would load silently
            self.register_buffer("layer_norm_marker", torch.ones(1))
        self._build_scaling()
        names = ["actor", *self.weight_names]
        self.layouts = {}
        for name in filter(_NETWORK_SPECS.__contains__, names):
            spec = _NETWORK_SPECS[name]
            hidden_sizes = critic_arch if spec.role is NetworkRole.CRITIC else actor_arch
            n_outputs = spec.count_outputs(len(self.action_bounds.low))
            self.layouts[name] = make_layout(self._get_feature_map(name).size, [*hidden_sizes, n_outputs])
        network_names = {_NETWORK_SPECS[name].role: name for name in self.layouts}
        self.critic_name = network_names.get(NetworkRole.CRITIC)
        self.log_std_name = network_names.get(NetworkRole.LOG_STD)

        sizes = {name: int(self.layouts[_SHARED_LAYOUTS.get(name, name)][-1, WEIGHT_OFFSET]) for name in names}
        n_weights = sum(sizes.values())
        check_memory(f"{n_weights:,} weights", 4 * n_weights, "Reduce net_arch or the number of features.")
        self.weights = nn.ParameterDict(
            {name: nn.Parameter(torch.zeros(size), requires_grad=False) for name, size in sizes.items()}
        )
        for name, layout in self.layouts.items():
            # Output layers keep their zero weights, so every network initially outputs 0.
            for (width, start), (_, end) in itertools.pairwise(layout[:-1]):
                fan_in = (end - start) / width
                self.weights[name][start:end].normal_(0, fan_in**-0.5)

    def _build_scaling(self) -> None:
        flattener, mode = self.flattener, self.observation_scaling
        low, high = flattener.low, flattener.high
        on_unit_cube = self.actor_features.on_unit_cube or self.critic_features.on_unit_cube
        has_explicit_bounds = self.observation_bounds is not None
        if has_explicit_bounds:
            validation.reject_inapplicable_args(
                "when features='raw' or observation_scaling='running'",
                observation_bounds=mode == "running" or not on_unit_cube,
            )
            bounds = np.asarray(self.observation_bounds, dtype=float)
            if bounds.shape != (2, flattener.size) or not (bounds[0] < bounds[1]).all():
                requirement = f"(low, high) of shape (2, {flattener.size}) with low < high"
                raise validation.make_value_error("observation_bounds", self.observation_bounds, requirement)
            low, high = bounds
            self.observation_bounds = bounds.tolist()
        is_bounded = (np.abs([low, high]) < MAX_ABS_INPUT).all(axis=0) & (flattener.categorical | (mode != "running"))
        if mode == "none" and on_unit_cube and not is_bounded.all():
            requirement = "finite for grid features on an unbounded observation space when observation_scaling='none'"
            raise validation.make_value_error("observation_bounds", self.observation_bounds, requirement)
        self._low = np.where(is_bounded, low, -np.inf).astype(np.float64)
        self._high = np.where(is_bounded, high, np.inf).astype(np.float64)
        self._standardize_mask = ~flattener.categorical & (mode != "none")
        use_bounds_mask = is_bounded & (~self._standardize_mask | has_explicit_bounds)
        self.register_buffer("running_stats", torch.zeros(3, flattener.size, dtype=torch.float64))
        self.register_buffer("use_bounds_mask", torch.as_tensor(use_bounds_mask, dtype=torch.float32))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "weight_names": self.weight_names,
            "initial_std": self.initial_std,
            "observation_scaling": self.observation_scaling,
            **self._subclass_kwargs,
        }

    def refresh_guard(self) -> ModuleGuard:
        """Return the guard of the current tensors, after discarding the cached kernels if any tensor has been replaced.

        NumPy views of the tensors are valid for as long as this returns the same object.
        """
        guard = self._kernel_cache.get("guard")
        if guard is None or guard.has_changed():
            self._kernel_cache.clear()
            guard = self._kernel_cache["guard"] = _TensorGuard(self)
        return guard

    def get_weight_vector(self, name: str) -> np.ndarray:
        """Return a writable view of the weight vector `name`, or an empty array if the policy has no such vector."""
        return self.weights[name].detach().numpy() if name in self.weights else np.zeros(0, np.float32)

    def make_scaler(self) -> Scaler:
        """Return a view of the observation scaling state, with a new output array."""
        return Scaler(
            is_adaptive=self.observation_scaling != "none",
            low=self._low,
            high=self._high,
            standardize_mask=self._standardize_mask,
            running_stats=self.running_stats.numpy(),
            use_bounds_mask=self.use_bounds_mask.numpy(),
            scaled_observation=np.zeros(self.flattener.size),
        )

    def _get_feature_map(self, name: str) -> FeatureMap:
        return self.critic_features if _NETWORK_SPECS[name].role is NetworkRole.CRITIC else self.actor_features

    def make_network(
        self,
        name: str,
        n_slots: int = 1,
        normalize_steps: bool = False,
        feature_source: Network | None = None,
        register_state: Callable[..., np.ndarray] | None = None,
    ) -> Network:
        """Return a view of the network `name`, with new work arrays.

        :param n_slots: Number of states that the work arrays hold.
        :param normalize_steps: See `Network.normalize_steps`.
        :param feature_source: A network whose feature arrays are shared, so that each state is encoded once.
        :param register_state: Enables preconditioning; see `make_preconditioner`.
        """
        layout, feature_map = self.layouts[name], self._get_feature_map(name)
        n_layers, max_width = len(layout) - 1, layout[:, WIDTH].max()
        if feature_source is None:
            indices = np.tile(np.arange(feature_map.n_active) % feature_map.size, (n_slots, 1))
            values = np.zeros((n_slots, feature_map.n_active), np.float32)
        else:
            indices, values = feature_source.indices, feature_source.values
        is_critic = _NETWORK_SPECS[name].role is NetworkRole.CRITIC
        max_size = max(max_width + 1, feature_map.n_active)
        return Network(
            weights=self.get_weight_vector(name),
            layout=layout,
            activation=self._activation,
            layer_norm=self._layer_norm,
            normalize_steps=normalize_steps,
            output_weight_scale=_CRITIC_OUTPUT_WEIGHT_SCALE
            if normalize_steps and is_critic and not register_state
            else 0.0,
            preconditioner=make_preconditioner(register_state, is_critic, n_slots, n_layers, max_size),
            indices=indices,
            values=values,
            dense_indices=np.arange(max_size),
            activations=np.zeros((n_slots, n_layers, max_width + 1), np.float32),
            normalized=np.zeros((n_slots, n_layers, max_width + 1), np.float32),
            inv_stds=np.zeros((n_slots, n_layers), np.float32),
            grads=np.zeros((n_slots, n_layers, max_width + 1), np.float32),
            tangents=np.zeros((n_layers, max_width + 1), np.float32),
        )

    def outputs(self, name: str, observations: Any) -> np.ndarray:
        """Evaluate one network.

        :param name: "actor" for mu(s), in normalized units before clipping; "value" for V(s); or any key of `layouts`.
        :param observations: One observation or a batch.
        :return: Shape (batch_size, n_outputs).
        """
        batch, batch_size, _ = self.flattener.as_batch(observations)
        name = validation.check_choice("name", name, self.layouts)
        self.refresh_guard()
        return self._evaluate_network(name, self.flattener.flatten(batch, batch_size))

    def _evaluate_network(self, name: str, inputs: np.ndarray) -> np.ndarray:
        """Evaluate a network on flat observations. The caller must call `refresh_guard` first."""
        if name not in self._kernel_cache:
            fixed_args = self.make_network(name), self._get_feature_map(name), self.make_scaler()
            bound_kernel = bind_kernel(steps.evaluate_network, *fixed_args, example_args=(inputs, np.empty((1, 1))))
            self._kernel_cache[name] = bound_kernel, int(self.layouts[name][-2, WIDTH])
        evaluate, n_outputs = self._kernel_cache[name]
        out = np.empty((len(inputs), n_outputs))
        evaluate(inputs, out)
        return out

    def predict_scaled_actions(self, batch: Any, batch_size: int, deterministic: bool = True) -> np.ndarray:
        """Return unclipped actions in normalized units, shape (batch_size, action_dim).

        :param deterministic: If False, a Gaussian policy samples; a deterministic policy returns mu(s) regardless.
        """
        self.refresh_guard()
        inputs = self.flattener.flatten(batch, batch_size)
        actions = self._evaluate_network("actor", inputs)
        if not deterministic and self.log_std_name:
            log_std = self._evaluate_network(self.log_std_name, inputs).clip(-MAX_ABS_LOG_STD, MAX_ABS_LOG_STD)
            actions += self.initial_std * np.exp(log_std) * self._rng.standard_normal(actions.shape)
        return actions

    def _build_torch_actor(self) -> nn.Module:
        return TorchActor(self.flattener, self.make_scaler(), self.actor_features, self.make_network("actor"))

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> torch.Tensor:
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise ValueError(
                f"torch cannot trace the numba kernels of {type(self).__name__}; export model.export_policy() or "
                "policy.exportable() instead"
            )
        arrays = {key: tensor.cpu().numpy() for key, tensor in as_dict(observation).items()}
        batch, batch_size, _ = self.flattener.as_batch(arrays.get(None, arrays))
        actions = self.predict_scaled_actions(batch, batch_size, deterministic)
        return torch.as_tensor(actions.clip(-1, 1), dtype=torch.float32)

    def forward(self, observation: PyTorchObs, deterministic: bool = False) -> torch.Tensor:
        """Return actions in [-1, 1], shape (batch_size, action_dim). The result is not differentiable."""
        return self._predict(observation, deterministic)
