"""Planar carts and arms from one MJCF template, for tasks of Lillicrap et al. 2016 that have no current equivalent."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import mujoco
import numpy as np
from gymnasium import spaces, utils
from gymnasium.envs.mujoco import MujocoEnv

from sb3_dpg.common import validation

_ACTION_COST = 0.01
_MAX_LINKS = 10
_FIXED_TARGET = (0.8, -0.6)  # at the length of the arm
_CAMERA_CONFIG: dict[str, Any] = {"distance": 4.0, "azimuth": 90.0, "elevation": 0.0, "lookat": np.zeros(3)}

# Bodies move in the x-z plane. Only the puck collides, with the links.
_TEMPLATE = """
<mujoco>
  <option timestep="0.01" integrator="implicitfast" gravity="0 0 {gravity}"/>
  <default>
    <joint axis="0 1 0" damping="{damping}" armature="{armature}"/>
    <geom size="0.02" density="500" contype="0" conaffinity="1" condim="1" rgba="0.8 0.5 0.2 1"/>
    <motor ctrlrange="-1 1" ctrllimited="true"/>
  </default>
  <worldbody>
    <light pos="0 -3 1" dir="0 3 -1"/>
    <body name="target" mocap="true"><geom size="0.04" conaffinity="0" rgba="0.9 0.1 0.1 1"/></body>
    {bodies}
  </worldbody>
  <actuator>{motors}</actuator>
</mujoco>
"""
_CART = """
<body>
  <joint name="cart" type="slide" axis="1 0 0" range="-2 2" damping="0.1"/>
  <geom type="box" size="0.1 0.05 0.05" mass="1"/>
  <site/>
  {poles}
</body>
"""
_PUCK = """
<body name="puck">
  <joint type="slide" axis="1 0 0" damping="0.1" armature="0"/>
  <joint type="slide" axis="0 0 1" damping="0.1" armature="0"/>
  <geom size="0.06" mass="0.1" contype="1" rgba="0.2 0.4 0.9 1"/>
</body>
"""


def _format_chain(name: str, lengths: Sequence[float]) -> str:
    """Return the MJCF of upright links in series, with the hinges `{name}0`, `{name}1`, ... and a site at the tip."""
    links = "".join(
        f'<body pos="0 0 {offset}"><joint name="{name}{index}"/><geom type="capsule" fromto="0 0 0 0 0 {length}"/>'
        for index, (offset, length) in enumerate(zip([0, *lengths], lengths, strict=False))
    )
    return f'{links}<site pos="0 0 {lengths[-1]}"/>{"</body>" * len(lengths)}'


class _Linkage(MujocoEnv):
    """A model from the template, stepped every 0.04 s. Episodes never terminate.

    The reward is minus the sum of the lengths of the task's error vectors, minus 0.01 times the squared action. An
    observation holds the slide positions, the hinge angles' cosines and sines, the velocities and the error vectors.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["human", "rgb_array"], "render_fps": 25}  # type: ignore[misc]

    def __init__(self, mjcf: str, render_mode: str | None) -> None:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "linkage.xml")
            path.write_text(mjcf)
            super().__init__(str(path), 4, None, render_mode, default_camera_config=_CAMERA_CONFIG)
        self._is_hinge = self.model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE
        mujoco.mj_kinematics(self.model, self.data)
        self._initial_site_positions = self.data.site_xpos.copy()
        self.observation_space = spaces.Box(-np.inf, np.inf, self._get_obs().shape, np.float64)

    def _compute_errors(self) -> np.ndarray:
        """Return the vectors that the agent must bring to zero, shape (n, 3)."""
        raise NotImplementedError

    def _get_obs(self) -> np.ndarray:
        slides, angles = self.data.qpos[~self._is_hinge], self.data.qpos[self._is_hinge]
        errors = self._compute_errors()[:, ::2].ravel()
        return np.concatenate([slides, np.cos(angles), np.sin(angles), self.data.qvel, errors])

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        """Apply `action`, clipped to [-1, 1]."""
        action = np.clip(action, -1, 1)
        self.do_simulation(action, self.frame_skip)
        mujoco.mj_kinematics(self.model, self.data)  # `mj_step` leaves the positions from before its integration
        reward = -np.linalg.norm(self._compute_errors(), axis=1).sum() - _ACTION_COST * (action @ action)
        if self.render_mode == "human":
            self.render()
        return self._get_obs(), float(reward), False, False, {}


class Cart(_Linkage, utils.EzPickle):
    """Hold a cart of 1 kg at the origin with a force of up to 10 N, and each pole on it upright.

    Without poles, the initial position and velocity are uniform in [-1, 1]. With poles, all are within 0.02 of 0.

    :param pole_lengths: The length in metres of each pole. They are in parallel, each hinged to the cart.
    """

    def __init__(self, pole_lengths: Sequence[float] = (), render_mode: str | None = None) -> None:
        utils.EzPickle.__init__(self, pole_lengths, render_mode)
        lengths = [validation.check_float("pole_lengths", length, 0.05, 10) for length in pole_lengths]
        poles = "".join(_format_chain(f"pole{index}_", [length]) for index, length in enumerate(lengths))
        bodies, motors = _CART.format(poles=poles), '<motor joint="cart" gear="10"/>'
        mjcf = _TEMPLATE.format(gravity=-9.81, damping=0.001, armature=0, bodies=bodies, motors=motors)
        super().__init__(mjcf, render_mode)

    def _compute_errors(self) -> np.ndarray:
        return self.data.site_xpos - self._initial_site_positions

    def reset_model(self) -> np.ndarray:
        """Draw the initial state, and return its observation."""
        bound = 0.02 if self._is_hinge.any() else 1.0
        self.set_state(*self.np_random.uniform(-bound, bound, (2, self.model.nq)))
        return self._get_obs()


class Arm(_Linkage, utils.EzPickle):
    """Bring the tip of an arm of 1 m, or a puck that it hits, to a target. There is no gravity.

    :param n_links: The number of links, each with a motor of 1 N m.
    :param is_target_fixed: Use the same target in every episode, and initial angles within 0.1 of a straight arm.
        Otherwise the angles are uniform, and the target is the tip's position for other uniform angles.
    :param has_puck: Add a puck at 0.5 to 0.9 m from the base. The errors are then tip to puck and puck to target.
    """

    def __init__(
        self, n_links: int = 3, is_target_fixed: bool = False, has_puck: bool = False, render_mode: str | None = None
    ) -> None:
        utils.EzPickle.__init__(self, n_links, is_target_fixed, has_puck, render_mode)
        n_links = self._n_links = validation.check_int("n_links", n_links, 1, _MAX_LINKS)
        self._is_target_fixed = validation.check_bool("is_target_fixed", is_target_fixed)
        self._has_puck = validation.check_bool("has_puck", has_puck)
        bodies = _format_chain("hinge", [1 / n_links] * n_links) + _PUCK * has_puck
        motors = "".join(f'<motor joint="hinge{index}"/>' for index in range(n_links))
        mjcf = _TEMPLATE.format(gravity=0, damping=0.2, armature=0.02, bodies=bodies, motors=motors)
        super().__init__(mjcf, render_mode)

    def _compute_errors(self) -> np.ndarray:
        puck_positions = [self.data.body("puck").xpos] if self._has_puck else []
        return np.diff([self.data.site_xpos[0], *puck_positions, self.data.mocap_pos[0]], axis=0)

    def reset_model(self) -> np.ndarray:
        """Draw the initial state and the target, and return the observation."""
        rng, target = self.np_random, _FIXED_TARGET
        if not self._is_target_fixed:
            headings = rng.uniform(-np.pi, np.pi, self._n_links)
            target = np.sin(headings).mean(), np.cos(headings).mean()
        self.data.mocap_pos[0, ::2] = target
        bound = 0.1 if self._is_target_fixed else np.pi
        positions = rng.uniform(-bound, bound, self._n_links)
        if self._has_puck:
            heading, radius = rng.uniform((-np.pi, 0.5), (np.pi, 0.9))
            positions = np.append(positions, radius * np.array([np.sin(heading), np.cos(heading)]))
        self.set_state(positions, np.zeros(self.model.nv))
        return self._get_obs()
