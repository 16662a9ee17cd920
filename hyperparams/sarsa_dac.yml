# Tuned with Optuna on seeds >= 1000. `ENV@LABEL` entries are for the benchmark's agent variants.
# The tile-coded entries were tuned with `dueling: false`, and their learning rates depend on it.
default:
  policy: MlpPolicy
  n_timesteps: 300000

sb3_dpg/MountainCar-v0:
  policy: LinearPolicy
  n_timesteps: 100000
  learning_rate: 0.004827
  qf_learning_rate: 0.164
  noise_std: 0.5086
  noise_correlation: 0.5
  gamma: 0.99
  dueling: false
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none

sb3_dpg/Pendulum-v0:
  policy: LinearPolicy
  n_timesteps: 500000
  learning_rate: 0.006138
  qf_learning_rate: 0.04729
  noise_std: 2.346
  noise_correlation: 0.5
  gamma: 0.99
  dueling: false
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none

sb3_dpg/PuddleWorld-v0:
  policy: LinearPolicy
  n_timesteps: 500000
  learning_rate: 0.2076
  qf_learning_rate: 0.9681
  noise_std: 0.2099
  noise_correlation: 0.5
  gamma: 0.999
  dueling: false
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none
