"""Three plants in engineering units, each with a PID controller that reads the same observation as a policy."""

import abc
import math
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Plant(gym.Env, abc.ABC):
    """A set-point tracking task with process noise. The reward is minus the cost.

    An observation is the state, the set points and the integrals of the errors. The set points change every 50 steps.
    """

    action_range: ClassVar[tuple[list[float], list[float]]]
    setpoint_range: ClassVar[tuple[list[float], list[float]]]
    initial_state_range: ClassVar[tuple[list[float], list[float]]]
    process_noise: ClassVar[list[float]]
    error_unit: ClassVar[float]
    """An error of this size costs 1 a step. The first state variables are the controlled ones."""
    max_integral: ClassVar[float]
    gains: tuple[float, ...]

    def __init__(self) -> None:
        self.action_low, self.action_high = np.array(self.action_range)
        self.action_space = spaces.Box(*np.array(self.action_range, np.float32))
        self.observation_space = spaces.Box(-np.inf, np.inf, (len(self.process_noise) + 2 * len(self.action_low),))

    @abc.abstractmethod
    def advance_state(self, state: list[float], action: list[float]) -> list[float]:
        """Return the state one control interval later."""

    @abc.abstractmethod
    def compute_pid_action(self, observation: np.ndarray) -> np.ndarray:
        """Return the controller's action, before clipping."""

    def _get_observation(self) -> np.ndarray:
        return np.concatenate([self.state, self.setpoints, self.integrals], dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.state: np.ndarray = self.np_random.uniform(*self.initial_state_range)
        self.setpoints: np.ndarray = self.np_random.uniform(*self.setpoint_range)
        self.integrals, self.n_steps = np.zeros(len(self.setpoints)), 0
        return self._get_observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        noise = self.np_random.standard_normal(len(self.state)) * self.process_noise
        self.state = self.advance_state(self.state.tolist(), action.tolist()) + noise
        errors = self.setpoints - self.state[: len(self.setpoints)]
        self.integrals = (self.integrals + errors).clip(-self.max_integral, self.max_integral)
        efforts = (2 * action - self.action_low - self.action_high) / (self.action_high - self.action_low)
        cost = errors @ errors / self.error_unit**2 + 0.1 * efforts @ efforts
        self.n_steps += 1
        if self.n_steps % 50 == 0:
            self.setpoints = self.np_random.uniform(*self.setpoint_range)
        return self._get_observation(), -float(cost), False, self.n_steps == 150, {}


class Reactor(Plant):
    """An exothermic stirred tank (Seborg et al., Process Dynamics and Control), whose coolant sets its temperature.

    The state is the temperature in K and the concentration in mol/l. It runs away if the coolant stays above 305 K.
    """

    action_range = [270.0], [330.0]
    setpoint_range = [315.0], [335.0]
    initial_state_range = [315.0, 0.8], [330.0, 0.9]
    process_noise: ClassVar = [0.1, 0.001]
    error_unit, max_integral = 3.0, 100.0
    gains = (3.0, 0.3)

    def advance_state(self, state: list[float], action: list[float]) -> list[float]:
        (temperature, concentration), dt = state, 0.01  # minutes
        for _ in range(5):
            rate = 7.2e10 * math.exp(-8750 / temperature)
            reacted = concentration * (1 - math.exp(-rate * dt))
            concentration += dt * (1 - concentration) - reacted
            temperature += dt * (350 - temperature + 2.09 * (action[0] - temperature)) + 209.2 * reacted
        return [temperature, concentration]

    def compute_pid_action(self, observation: np.ndarray) -> np.ndarray:
        temperature, _, setpoint, integral = observation
        return np.array([300 + self.gains[0] * (setpoint - temperature) + self.gains[1] * integral])


class QuadrupleTank(Plant):
    """Johansson's (2000) four tanks at their minimum-phase setting. Two pump voltages set the lower levels, in cm."""

    action_range = [0.0, 0.0], [6.0, 6.0]
    setpoint_range = [10.5, 10.5], [14.5, 14.5]
    initial_state_range = [10.5, 10.5, 1.3, 1.0], [14.5, 14.5, 2.3, 1.8]
    process_noise: ClassVar = [0.02] * 4
    error_unit, max_integral = 1.0, 30.0
    gains = (1.5, 0.15)

    def advance_state(self, state: list[float], action: list[float]) -> list[float]:
        pump_1, pump_2, dt = 3.33 * action[0], 3.35 * action[1], 3.0  # seconds
        outlets = (0.071, 0.057, 0.071, 0.057)
        flows = [outlet * math.sqrt(2 * 981 * max(level, 0)) for outlet, level in zip(outlets, state, strict=True)]
        inflows = (0.7 * pump_1 + flows[2], 0.6 * pump_2 + flows[3], 0.4 * pump_2, 0.3 * pump_1)
        return [state[tank] + dt * (inflows[tank] - flows[tank]) / (28, 32, 28, 32)[tank] for tank in range(4)]

    def compute_pid_action(self, observation: np.ndarray) -> np.ndarray:
        return 3 + self.gains[0] * (observation[4:6] - observation[:2]) + self.gains[1] * observation[6:]


class Servo(Plant):
    """A DC motor that holds an arm against gravity. The state is the angle in degrees and its rate."""

    action_range = [-24.0], [24.0]
    setpoint_range = [-45.0], [45.0]
    initial_state_range = [-45.0, -20.0], [45.0, 20.0]
    process_noise: ClassVar = [0.05, 2.0]
    error_unit, max_integral = 15.0, 400.0
    gains = (0.6, 0.02, 0.06)

    def advance_state(self, state: list[float], action: list[float]) -> list[float]:
        (angle, velocity), dt = state, 0.01  # seconds
        for _ in range(4):
            velocity += dt * (120 * action[0] - 3 * velocity - 900 * math.sin(math.radians(angle)))
            angle += dt * velocity
        return [angle, velocity]

    def compute_pid_action(self, observation: np.ndarray) -> np.ndarray:
        angle, velocity, setpoint, integral = observation
        return np.array([self.gains[0] * (setpoint - angle) + self.gains[1] * integral - self.gains[2] * velocity])
