# The class's defaults are the paper's.
default:
  policy: MlpPolicy
  n_timesteps: 1000000

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 30000

# Pixel entries reduce the paper's buffer_size, which would need 37 GB.
sb3_dpg/InvertedPendulumPixels-v0: &pixels
  policy: CnnPolicy
  n_timesteps: 100000
  buffer_size: 100000

sb3_dpg/HalfCheetahPixels-v0: *pixels
sb3_dpg/HopperPixels-v0: *pixels
sb3_dpg/Walker2dPixels-v0: *pixels

# At the first dense layer the image features dominate the action, and the critic does not learn the control cost.
sb3_dpg/ReacherPixels-v0:
  <<: *pixels
  policy_kwargs:
    action_layer: 1

# A larger tau, a smaller gamma and no weight decay, so that it learns in minutes.
sb3_dpg/PendulumPixels-v0:
  <<: *pixels
  n_timesteps: 12000
  tau: 0.01
  gamma: 0.9
  critic_l2: 0.0
