# Tuned with Optuna on seeds >= 1000. `ENV@LABEL` entries are for the benchmark's agent variants.
default:
  policy: LinearPolicy
  n_timesteps: 10000

sb3_dpg/Bandit10-v0:
  policy: LinearPolicy
  n_timesteps: 10000
  learning_rate: 0.001787
  noise_std: 0.01

sb3_dpg/Bandit25-v0:
  policy: LinearPolicy
  n_timesteps: 10000
  learning_rate: 0.01585
  noise_std: 0.01

sb3_dpg/Bandit50-v0:
  policy: LinearPolicy
  n_timesteps: 10000
  learning_rate: 0.08642
  noise_std: 0.01

sb3_dpg/Bandit10-v0@stochastic_ac_b, paper rule:
  policy: LinearPolicy
  n_timesteps: 10000
  learning_rate: 0.000704
  noise_std: 0.01
  normalize_steps: false
  scale_td_error: false
  respect_bounds: false

sb3_dpg/Bandit25-v0@stochastic_ac_b, paper rule:
  policy: LinearPolicy
  n_timesteps: 10000
  learning_rate: 0.001377
  noise_std: 0.01
  normalize_steps: false
  scale_td_error: false
  respect_bounds: false

sb3_dpg/Bandit50-v0@stochastic_ac_b, paper rule:
  policy: LinearPolicy
  n_timesteps: 10000
  learning_rate: 0.002973
  noise_std: 0.01
  normalize_steps: false
  scale_td_error: false
  respect_bounds: false
