"""dm_control's tasks through shimmy, with flat observations. They need the `table1` extra."""

from typing import Any

import gymnasium as gym
from dm_control import manipulation, suite
from shimmy.dm_control_compatibility import DmControlCompatibilityV0

_FIXED_SEED = 2  # seed 0 starts reach_site at its target, and seed 1 starts bring_ball with the ball in the gripper


class FixedInitialState(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """A wrapper that starts every episode from the same state, with the same target."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset the env with a fixed seed, whatever `seed` is."""
        return self.env.reset(seed=_FIXED_SEED, options=options)


def make_dm_control_env(task: str, is_fixed: bool = False, render_mode: str | None = None) -> gym.Env:
    """Create a dm_control task. This is the entry point of the `Dm*-v0` ids.

    :param task: "DOMAIN-TASK" for the Control Suite, or the name of a manipulation task.
    :param is_fixed: Apply `FixedInitialState`.
    :param render_mode: One of shimmy's render modes.
    """
    domain, _, task_name = task.partition("-")
    # The registered time limit truncates a suite task. Its own step counter would also end a planner's simulations.
    dm_env = suite.load(domain, task_name, {"time_limit": float("inf")}) if task_name else manipulation.load(task)
    env: gym.Env = gym.wrappers.FlattenObservation(DmControlCompatibilityV0(dm_env, render_mode))
    return FixedInitialState(env) if is_fixed else env
