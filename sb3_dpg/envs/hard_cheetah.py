"""The hardCheetah task of Lillicrap et al. 2016."""

from typing import Any

from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv


class HardCheetah(HalfCheetahEnv):
    """HalfCheetah-v5, with its arguments, without the joint stiffness that holds it up."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.model.jnt_stiffness[:] = 0
