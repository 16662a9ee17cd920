# Tuned with Optuna on seeds >= 1000. `ENV@LABEL` entries are for the benchmark's agent variants.
# InvertedPendulum and Reacher use the hyperparameters tuned for copdac.
default: &default
  policy: MlpPolicy
  n_timesteps: 300000

Pendulum-v1:
  policy: LinearPolicy
  n_timesteps: 180000
  learning_rate: 0.02443
  qf_learning_rate: 0.4334
  noise_std: 0.687
  noise_correlation: 0.0
  vf_learning_rate: 0.5513
  correction_learning_rate: 6.403e-05
  gamma: 0.9977
  policy_kwargs:
    features_kwargs: {n_tilings: 16, n_tiles: 12}

MountainCarContinuous-v0:
  policy: LinearPolicy
  n_timesteps: 100000
  learning_rate: 0.001203
  qf_learning_rate: 0.01513
  noise_std: 0.3827
  noise_correlation: 0.9
  vf_learning_rate: 0.3178
  correction_learning_rate: 1.248e-05
  gamma: 0.997
  policy_kwargs:
    features_kwargs: {n_tilings: 8, n_tiles: 8}

InvertedPendulum-v5:
  policy: MlpPolicy
  preconditioned: false
  n_timesteps: 50000
  learning_rate: 0.008216
  qf_learning_rate: 0.009437
  noise_std: 0.4044
  noise_correlation: 0.9
  vf_learning_rate: 0.05183
  gamma: 0.9913
  policy_kwargs:
    net_arch: [128]
    input_gain: 1.933
  correction_learning_rate: 0.0001

sb3_dpg/MountainCar-v0:
  policy: LinearPolicy
  n_timesteps: 100000
  learning_rate: 0.05099
  qf_learning_rate: 0.1588
  noise_std: 0.9343
  noise_correlation: 0.9
  vf_learning_rate: 0.3037
  correction_learning_rate: 0.00024
  gamma: 0.99
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none

sb3_dpg/OctopusArm-v0:
  policy: MlpPolicy
  preconditioned: false
  n_timesteps: 300000
  learning_rate: 0.001526
  qf_learning_rate: 0.03183
  noise_std: 0.3415
  noise_correlation: 0.9
  vf_learning_rate: 0.6937
  correction_learning_rate: 6.78e-05
  gamma: 0.9563
  policy_kwargs:
    net_arch:
      pi: [8]
      vf: [40]
    activation_fn: sigmoid

sb3_dpg/Pendulum-v0:
  policy: LinearPolicy
  n_timesteps: 500000
  learning_rate: 0.226
  qf_learning_rate: 0.2249
  noise_std: 2.182
  noise_correlation: 0.5
  vf_learning_rate: 0.333
  correction_learning_rate: 6.124e-05
  gamma: 0.99
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none

sb3_dpg/PuddleWorld-v0:
  policy: LinearPolicy
  n_timesteps: 500000
  learning_rate: 0.05443
  qf_learning_rate: 0.1122
  noise_std: 0.7787
  noise_correlation: 0.5
  vf_learning_rate: 0.8277
  correction_learning_rate: 0.001053
  gamma: 0.999
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none

Reacher-v5:
  policy: MlpPolicy
  preconditioned: false
  n_timesteps: 300000
  learning_rate: 0.0007207
  qf_learning_rate: 0.008365
  noise_std: 0.1213
  noise_correlation: 0.9
  vf_learning_rate: 0.3722
  gamma: 0.9309
  policy_kwargs:
    net_arch: [128]
    input_gain: 2.448
  correction_learning_rate: 0.0001

Pendulum-v1@copdac_gq, class defaults: *default
