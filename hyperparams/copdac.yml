# Tuned with Optuna on seeds >= 1000. `ENV@LABEL` entries are for the benchmark's agent variants.
# The entries of the two market envs were set without a search.
default: &default
  policy: MlpPolicy
  n_timesteps: 300000

Pendulum-v1:
  policy: LinearPolicy
  n_timesteps: 180000
  learning_rate: 0.07973
  qf_learning_rate: 0.09339
  noise_std: 0.6727
  noise_correlation: 0.0
  vf_learning_rate: 0.1428
  gamma: 0.9963
  policy_kwargs:
    features_kwargs: {n_tilings: 16, n_tiles: 8}

MountainCarContinuous-v0:
  policy: LinearPolicy
  n_timesteps: 100000
  learning_rate: 0.002959
  qf_learning_rate: 0.1222
  noise_std: 0.7668
  noise_correlation: 0.0
  vf_learning_rate: 0.1739
  gamma: 0.9949
  policy_kwargs:
    features_kwargs: {n_tilings: 32, n_tiles: 11}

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

Swimmer-v5:
  policy: MlpPolicy
  preconditioned: false
  n_timesteps: 300000
  learning_rate: 0.002685
  qf_learning_rate: 0.01266
  noise_std: 1.233
  noise_correlation: 0.9
  vf_learning_rate: 0.9833
  gamma: 0.9976
  policy_kwargs:
    net_arch: [32]
    input_gain: 0.8613

sb3_dpg/SignalMarket-v0:
  policy: LinearPolicy
  n_timesteps: 1000000
  learning_rate: 3.0e-05
  qf_learning_rate: 0.002
  vf_learning_rate: 0.01
  noise_std: 0.2
  gamma: 0.5
  policy_kwargs:
    features: raw
    features_kwargs: {degree: 2}

sb3_dpg/PriceMarket-v0:
  policy: LinearPolicy
  n_timesteps: 100000
  learning_rate: 0.0003
  qf_learning_rate: 0.002
  vf_learning_rate: 0.01
  noise_std: 0.2
  gamma: 0.5
  policy_kwargs:
    features: raw
    features_kwargs: {degree: 2}

sb3_dpg/MountainCar-v0:
  policy: LinearPolicy
  n_timesteps: 100000
  learning_rate: 0.02196
  qf_learning_rate: 0.01392
  noise_std: 0.3425
  noise_correlation: 0.0
  vf_learning_rate: 0.8694
  gamma: 0.99
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none

sb3_dpg/MountainCar-v0@copdac, paper rule:
  policy: LinearPolicy
  n_timesteps: 100000
  learning_rate: 0.0004962
  qf_learning_rate: 0.005212
  noise_std: 0.1262
  noise_correlation: 0.9
  vf_learning_rate: 0.04639
  gamma: 0.99
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none
  normalize_steps: false
  scale_td_error: false
  respect_bounds: false

sb3_dpg/MountainCar-v0@copdac, natural:
  policy: LinearPolicy
  n_timesteps: 100000
  learning_rate: 9.617e-05
  qf_learning_rate: 0.01504
  noise_std: 0.7321
  noise_correlation: 0.0
  vf_learning_rate: 0.4783
  gamma: 0.99
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none
  natural: true

sb3_dpg/OctopusArm-v0:
  policy: MlpPolicy
  preconditioned: false
  n_timesteps: 300000
  learning_rate: 0.001095
  qf_learning_rate: 0.01646
  noise_std: 0.2655
  noise_correlation: 0.9
  vf_learning_rate: 0.9636
  gamma: 0.9842
  policy_kwargs:
    net_arch:
      pi: [8]
      vf: [40]
    activation_fn: sigmoid

sb3_dpg/OctopusArm-v0@copdac, paper rule:
  policy: MlpPolicy
  n_timesteps: 300000
  learning_rate: 0.0008556
  qf_learning_rate: 0.00019
  noise_std: 0.6116
  noise_correlation: 0.0
  vf_learning_rate: 0.01035
  gamma: 0.9974
  policy_kwargs:
    net_arch:
      pi: [8]
      vf: [40]
    activation_fn: sigmoid
  normalize_steps: false
  scale_td_error: false
  respect_bounds: false

sb3_dpg/OctopusArm-v0@copdac, natural:
  policy: MlpPolicy
  n_timesteps: 300000
  learning_rate: 0.0001638
  qf_learning_rate: 0.03594
  noise_std: 0.7299
  noise_correlation: 0.5
  vf_learning_rate: 0.07748
  gamma: 0.9959
  policy_kwargs:
    net_arch:
      pi: [8]
      vf: [40]
    activation_fn: sigmoid
  natural: true

sb3_dpg/Pendulum-v0:
  policy: LinearPolicy
  n_timesteps: 500000
  learning_rate: 0.03694
  qf_learning_rate: 0.0177
  noise_std: 1.697
  noise_correlation: 0.5
  vf_learning_rate: 0.09629
  gamma: 0.99
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none

sb3_dpg/Pendulum-v0@copdac, paper rule:
  policy: LinearPolicy
  n_timesteps: 500000
  learning_rate: 0.0002517
  qf_learning_rate: 0.001199
  noise_std: 1.148
  noise_correlation: 0.0
  vf_learning_rate: 0.05272
  gamma: 0.99
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none
  normalize_steps: false
  scale_td_error: false
  respect_bounds: false

sb3_dpg/Pendulum-v0@copdac, natural:
  policy: LinearPolicy
  n_timesteps: 500000
  learning_rate: 4.297e-05
  qf_learning_rate: 0.2392
  noise_std: 0.9698
  noise_correlation: 0.5
  vf_learning_rate: 0.4573
  gamma: 0.99
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none
  natural: true

sb3_dpg/PuddleWorld-v0:
  policy: LinearPolicy
  n_timesteps: 500000
  learning_rate: 0.01624
  qf_learning_rate: 0.1528
  noise_std: 0.5447
  noise_correlation: 0.5
  vf_learning_rate: 0.06161
  gamma: 0.999
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none

sb3_dpg/PuddleWorld-v0@copdac, paper rule:
  policy: LinearPolicy
  n_timesteps: 500000
  learning_rate: 5.434e-05
  qf_learning_rate: 0.000186
  noise_std: 0.8266
  noise_correlation: 0.0
  vf_learning_rate: 0.008346
  gamma: 0.999
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none
  normalize_steps: false
  scale_td_error: false
  respect_bounds: false

sb3_dpg/PuddleWorld-v0@copdac, natural:
  policy: LinearPolicy
  n_timesteps: 500000
  learning_rate: 4.291e-05
  qf_learning_rate: 0.01999
  noise_std: 1.223
  noise_correlation: 0.5
  vf_learning_rate: 0.2871
  gamma: 0.999
  policy_kwargs:
    features_kwargs: {n_tilings: 10, n_tiles: 10}
    observation_scaling: none
  natural: true

# The class defaults, for more steps.
HalfCheetah-v5: &locomotion
  policy: MlpPolicy
  n_timesteps: 1000000
Hopper-v5: *locomotion
Walker2d-v5: *locomotion
Ant-v5: *locomotion

Pendulum-v1@copdac, class defaults: *default
