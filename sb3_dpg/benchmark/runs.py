"""The definition of a run, and the lookup of its Zoo hyperparameters."""

import contextlib
import functools
import importlib
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import rl_zoo3
import yaml
from stable_baselines3.common.env_util import make_vec_env

from sb3_dpg import zoo
from sb3_dpg.benchmark import sbx
from sb3_dpg.common import validation

zoo.register()

# The keys of a Zoo entry that can change the type of the observation space.
_ENV_KEYS = ("env_kwargs", "env_wrapper", "vec_env_wrapper")
_parse_yaml = functools.cache(yaml.safe_load)


def import_gym_packages(names: Sequence[str]) -> None:
    """Import the modules that register a user's envs, searching the working directory first, as `python -m` does."""
    if names and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    for name in names:
        importlib.import_module(name)


@functools.cache
def _has_dict_observations(env_id: str, env_config_json: str) -> bool:
    """Build the env with the `_ENV_KEYS` in `env_config_json`, and return whether its observation space is a Dict."""
    env_config = json.loads(env_config_json)
    try:
        env = make_vec_env(
            gymnasium.spec(env_id).make,
            env_kwargs=env_config.get("env_kwargs"),
            wrapper_class=rl_zoo3.get_wrapper_class(env_config),
        )
        with contextlib.closing(env):
            vec_env_wrapper: Any = rl_zoo3.get_wrapper_class(env_config, "vec_env_wrapper")
            space = (vec_env_wrapper(env) if vec_env_wrapper else env).observation_space
    except Exception:
        # The env may be available on remote workers only. If it fails in a worker too, the record reports the error.
        return False
    return isinstance(space, gymnasium.spaces.Dict)


@dataclass(frozen=True)
class Run:
    """One training run: an algorithm, an env and a seed.

    :param label: Agent name in records and reports; it distinguishes variants of one algorithm.
    :param algo: Zoo algorithm name.
    :param env: Registered env id.
    :param seed: Random seed.
    :param steps: Number of env steps; None uses the Zoo entry's `n_timesteps`.
    :param overrides: Hyperparameters that take precedence over the Zoo entry.
    :param evaluations: Number of points on the learning curve.
    :param eval_episodes: Number of episodes per evaluation.
    """

    label: str
    algo: str
    env: str
    seed: int
    steps: int | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    evaluations: int = 20
    eval_episodes: int = 10

    def __post_init__(self) -> None:
        validation.check_choice("algo", self.algo, rl_zoo3.ALGOS | sbx.CLASS_NAMES)
        if self.env not in gymnasium.registry:
            raise ValueError(f"env {self.env!r} is not registered; pass the module that registers it to --gym-packages")
        validation.check_int("seed", self.seed, 0)
        for name in ("steps", "evaluations", "eval_episodes"):
            if getattr(self, name) is not None:
                validation.check_int(name, getattr(self, name))

    @property
    def entry_name(self) -> str:
        """The key of this variant's tuned hyperparameters in the algorithm's YAML file."""
        return self.env if self.label == self.algo else f"{self.env}@{self.label}"

    def get_hyperparams(self) -> dict[str, Any]:
        """Return the run's Zoo entry with `overrides` and `steps` applied.

        The entry is the first that exists of: the variant's, the env's, that of a v5 env's v4, and `default`.
        """
        entries = _parse_yaml(zoo.get_hyperparams_path(self.algo.removeprefix(sbx.PREFIX)).read_text())
        candidates = (self.entry_name, self.env, self.env.replace("-v5", "-v4"), "default")
        name = next((name for name in candidates if name in entries), None)
        if name is None:
            raise ValueError(f"algo {self.algo!r} has no hyperparameters for env {self.env!r} and no 'default' entry")
        hyperparams = entries[name] | self.overrides
        if name == "default" and self._needs_multi_input_policy(hyperparams):
            hyperparams["policy"] = "MultiInputPolicy"
        return hyperparams | {"n_timesteps": int(self.steps or hyperparams["n_timesteps"])}

    def _needs_multi_input_policy(self, hyperparams: dict[str, Any]) -> bool:
        """Return whether the entry gives Dict observations to SB3's MlpPolicy. sb3_dpg's MlpPolicy accepts them."""
        if self.algo in zoo.ALGORITHMS or "policy" in self.overrides or hyperparams.get("policy") != "MlpPolicy":
            return False
        env_config = {key: hyperparams[key] for key in _ENV_KEYS if key in hyperparams}
        return _has_dict_observations(self.env, json.dumps(env_config))
