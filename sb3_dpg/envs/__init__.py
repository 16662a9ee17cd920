"""Gymnasium envs. Importing this package registers their ids by entry point, without importing any env module."""

import gymnasium

_PIXEL_BASE_ENV_IDS = ("Pendulum-v1", "InvertedPendulum-v5", "Reacher-v5", "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")
_DM_CONTROL_ENTRY_POINT = "sb3_dpg.envs.dm_control_tasks:make_dm_control_env"
_DM_CONTROL_TASKS = (
    ("CartpoleSwingup", "cartpole-swingup", 1000),
    ("CartpoleThreePoles", "cartpole-three_poles", 1000),
    ("QuadrupedWalk", "quadruped-walk", 1000),
    ("Stacker", "stacker-stack_2", 1000),
    ("BringBall", "manipulator-bring_ball", 1000),
    ("FixedBringBall", "manipulator-bring_ball", 1000),
    ("LiftBrick", "lift_brick_features", 250),
    ("ReachSite", "reach_site_features", 250),
    ("FixedReachSite", "reach_site_features", 250),
)


def _register_env(name: str, entry_point: str, max_episode_steps: int | None = None, **kwargs: object) -> None:
    gymnasium.register(f"sb3_dpg/{name}-v0", entry_point, max_episode_steps=max_episode_steps, kwargs=kwargs)


for _n_actions in (10, 25, 50):
    _register_env(f"Bandit{_n_actions}", "sb3_dpg.envs.bandit:Bandit", max_episode_steps=1, n_actions=_n_actions)
_register_env("MountainCar", "sb3_dpg.envs.mountain_car:MountainCar", max_episode_steps=5000)
_register_env("Pendulum", "sb3_dpg.envs.pendulum:Pendulum", max_episode_steps=5000)
_register_env("PuddleWorld", "sb3_dpg.envs.puddle_world:PuddleWorld", max_episode_steps=5000)
_register_env("OctopusArm", "sb3_dpg.envs.octopus_arm:OctopusArm", max_episode_steps=300)
_register_env("SignalMarket", "sb3_dpg.trading.signal_market:SignalMarket", max_episode_steps=1000)
_register_env("PriceMarket", "sb3_dpg.trading.price_market:PriceMarket")
for _env_id in _PIXEL_BASE_ENV_IDS:
    _register_env(f"{_env_id.split('-')[0]}Pixels", "sb3_dpg.envs.pixels:make_pixel_env", env_id=_env_id)

# The remaining tasks of Table 1 in Lillicrap et al. 2016.
_register_env("Cart", "sb3_dpg.envs.linkage:Cart", 100)
_register_env("CartpoleParallelDouble", "sb3_dpg.envs.linkage:Cart", 250, pole_lengths=(1.0, 0.3))
_register_env("Reacher1", "sb3_dpg.envs.linkage:Arm", 100, n_links=1)
for _n_links in (1, 2, 3):
    _register_env(f"FixedReacher{_n_links}", "sb3_dpg.envs.linkage:Arm", 100, n_links=_n_links, is_target_fixed=True)
_register_env("PuckArm", "sb3_dpg.envs.linkage:Arm", 100, has_puck=True)
_register_env("HardCheetah", "sb3_dpg.envs.hard_cheetah:HardCheetah", 1000)
_register_env("Racetrack", "sb3_dpg.envs.racetrack:Racetrack", 500)
for _name, _task, _max_episode_steps in _DM_CONTROL_TASKS:
    _register_env(f"Dm{_name}", _DM_CONTROL_ENTRY_POINT, _max_episode_steps, task=_task, is_fixed="Fixed" in _name)
