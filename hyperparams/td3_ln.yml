default: &default
  policy: MlpPolicy
  n_timesteps: 300000

# A position affects only one or two steps, and asset returns are mostly noise.
sb3_dpg/SignalMarket-v0: &market
  policy: MlpPolicy
  n_timesteps: 20000
  learning_starts: 10000
  gamma: 0.5
  n_steps: 1
  recency: 1
  learning_rate: 0.0003
  qf_learning_rate: 0.001
  batch_size: 256
  policy_kwargs: {net_arch: [32, 32]}

sb3_dpg/PriceMarket-v0: *market

Pendulum-v1:
  <<: *default
  n_timesteps: 20000

MountainCarContinuous-v0:
  <<: *default
  n_timesteps: 50000

# A longer warm-up makes poor gaits rarer. Episodes never terminate, so a short horizon and higher learning rates help.
HalfCheetah-v5:
  <<: *default
  learning_starts: 10000
  gamma: 0.97
  n_steps: 1
  learning_rate: 0.001
  qf_learning_rate: 0.002
  pessimism: 0.5
  noise_std: 0.1
  target_policy_noise: 0.1
  saturation_penalty: 0.02

# With constant learning rates the policy repeatedly loses and relearns a good gait.
Walker2d-v5:
  <<: *default
  learning_starts: 2500
  recency: 1
  learning_rate: lin_3e-4
  qf_learning_rate: 0.001

Hopper-v5:
  <<: *default
  learning_starts: 2500
  recency: 1
  learning_rate: lin_5e-4
  qf_learning_rate: lin_1.5e-3
  pessimism: 1.0

Ant-v5:
  <<: *default
  learning_starts: 2500
  learning_rate: lin_8e-4
  qf_learning_rate: lin_1.5e-3

HalfCheetah-v5@td3_ln, class defaults: *default
Hopper-v5@td3_ln, class defaults: *default
Ant-v5@td3_ln, class defaults: *default
Walker2d-v5@td3_ln, class defaults: *default

# Pixel entries only reduce buffer_size and batch_size for CPU training.
sb3_dpg/PendulumPixels-v0: &pixels
  <<: *default
  policy: CnnPolicy
  n_timesteps: 100000
  buffer_size: 100000
  batch_size: 32

sb3_dpg/InvertedPendulumPixels-v0: *pixels
sb3_dpg/ReacherPixels-v0: *pixels
sb3_dpg/HalfCheetahPixels-v0: *pixels
sb3_dpg/HopperPixels-v0: *pixels
sb3_dpg/Walker2dPixels-v0: *pixels
