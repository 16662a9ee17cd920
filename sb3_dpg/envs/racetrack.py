"""A driving task with the reward that Lillicrap et al. 2016 used for TORCS. It needs the `table1` extra."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from highway_env.envs.racetrack_env import ConnectedLaneRacetrackEnv

_COLLISION_REWARD = -1.0
_MAX_SPEED = 40.0  # highway-env's limit, in m/s


class Racetrack(gym.Wrapper):
    """highway-env's racetrack-v1, with acceleration and steering as actions.

    An observation is the flattened occupancy grid, followed by the speed as a fraction of its limit. The reward is the
    velocity along the lane in m/s, or -1 for a collision or for leaving the road, which terminate the episode.
    """

    metadata = ConnectedLaneRacetrackEnv.metadata

    def __init__(self, render_mode: str | None = None) -> None:
        config = {"action": {"type": "ContinuousAction", "longitudinal": True, "lateral": True}}
        super().__init__(gym.wrappers.FlattenObservation(ConnectedLaneRacetrackEnv(config, render_mode)))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(self.observation_space) + 1,))

    @property
    def _vehicle(self) -> Any:
        return self.get_wrapper_attr("vehicle")

    def _append_speed(self, grid: np.ndarray) -> np.ndarray:
        return np.append(grid, self._vehicle.speed / _MAX_SPEED).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Place the vehicles, and return the observation and the info dict."""
        grid, info = self.env.reset(seed=seed, options=options)
        return self._append_speed(grid), info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Drive for 0.2 s."""
        grid, _, terminated, truncated, info = self.env.step(action)
        vehicle = self._vehicle
        lane_heading = vehicle.lane.heading_at(vehicle.lane.local_coordinates(vehicle.position)[0])
        reward = _COLLISION_REWARD if terminated else vehicle.speed * math.cos(vehicle.heading - lane_heading)
        return self._append_speed(grid), float(reward), bool(terminated), bool(truncated), info
