# Tuned with Optuna on seeds >= 1000. `ENV@LABEL` entries are for the benchmark's agent variants.
default:
  policy: MlpPolicy
  n_timesteps: 300000

sb3_dpg/MountainCar-v0:
  policy: LinearPolicy
  n_timesteps: 100000
  learning_rate: 0.003626
  qf_learning_rate: 0.4336
  noise_std: 0.1962
  trace_decay: 0.6
  gamma: 0.99
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none

sb3_dpg/MountainCar-v0@stochastic_ac, paper rule:
  policy: LinearPolicy
  n_timesteps: 100000
  learning_rate: 0.0003407
  qf_learning_rate: 0.006283
  noise_std: 0.4716
  trace_decay: 0.3
  gamma: 0.99
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none
  normalize_steps: false
  scale_td_error: false
  respect_bounds: false
  preconditioned: false

sb3_dpg/Pendulum-v0:
  policy: LinearPolicy
  n_timesteps: 500000
  learning_rate: 0.0007827
  qf_learning_rate: 0.03087
  noise_std: 1.902
  trace_decay: 0.7
  gamma: 0.99
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none

sb3_dpg/Pendulum-v0@stochastic_ac, paper rule:
  policy: LinearPolicy
  n_timesteps: 500000
  learning_rate: 0.0001024
  qf_learning_rate: 0.004808
  noise_std: 0.5687
  trace_decay: 0.7
  gamma: 0.99
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none
  normalize_steps: false
  scale_td_error: false
  respect_bounds: false

sb3_dpg/PuddleWorld-v0:
  policy: LinearPolicy
  n_timesteps: 500000
  learning_rate: 0.000295
  qf_learning_rate: 0.1505
  noise_std: 0.1085
  trace_decay: 0.2
  gamma: 0.999
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none

sb3_dpg/PuddleWorld-v0@stochastic_ac, paper rule:
  policy: LinearPolicy
  n_timesteps: 500000
  learning_rate: 0.000121
  qf_learning_rate: 0.06503
  noise_std: 0.8563
  trace_decay: 0.3
  gamma: 0.999
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none
  normalize_steps: false
  scale_td_error: false
  respect_bounds: false
