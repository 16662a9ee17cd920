title: Silver et al. 2014
about: >-
  The paper gives no equations for its tasks, so these envs are reconstructions, and its values are read from its plots.
  Every agent on an env had the same Optuna budget. "Paper rule" disables all that this package adds to the updates.
  The bandits' noise starts at a standard deviation of 0.1, since their rewards have none and any search would minimize it.
theorems: true
noise_sweep: &bandits [sb3_dpg/Bandit10-v0, sb3_dpg/Bandit25-v0, sb3_dpg/Bandit50-v0]
figures:
  Figure 1: *bandits
  Figure 2: [sb3_dpg/MountainCar-v0, sb3_dpg/Pendulum-v0, sb3_dpg/PuddleWorld-v0]
  Figure 3: [sb3_dpg/OctopusArm-v0]
published:
  sb3_dpg/Bandit10-v0: {"copdac_b, paper rule": 0.003, "stochastic_ac_b, paper rule": 0.004}
  sb3_dpg/Bandit25-v0: {"copdac_b, paper rule": 0.017, "stochastic_ac_b, paper rule": 0.25}
  sb3_dpg/Bandit50-v0: {"copdac_b, paper rule": 0.025, "stochastic_ac_b, paper rule": 10}
  sb3_dpg/MountainCar-v0: {"copdac, paper rule": -300, "offpac, paper rule": -300, "stochastic_ac, paper rule": -3200}
  sb3_dpg/Pendulum-v0: {"copdac, paper rule": 4400, "offpac, paper rule": 4500, "stochastic_ac, paper rule": 2400}
  sb3_dpg/PuddleWorld-v0: {"copdac, paper rule": -2800, "offpac, paper rule": -5100, "stochastic_ac, paper rule": -3800}
  sb3_dpg/OctopusArm-v0: {"copdac, paper rule": 70}
groups:
  - envs: *bandits
    seeds: 5
    steps: 10000
    eval_episodes: 1
    settings: {noise_std: 0.01}
    agents:
      copdac_b:
      stochastic_ac_b:
      copdac_b, paper rule:
        algo: copdac_b
        settings: &paper_rule {normalize_steps: false, scale_td_error: false, respect_bounds: false}
      stochastic_ac_b, paper rule: {algo: stochastic_ac_b, settings: *paper_rule}

  - envs: [sb3_dpg/MountainCar-v0]
    seeds: 30
    steps: 100000
    evaluations: 10
    eval_episodes: 1
    settings: &tiles
      policy: LinearPolicy
      gamma: 0.99
      policy_kwargs: {features_kwargs: {n_tilings: 10, n_tiles: 10}, observation_scaling: none}
    agents: &tile_coded
      copdac:
      offpac:
      stochastic_ac:
      copdac, paper rule: {algo: copdac, settings: *paper_rule}
      offpac, paper rule: {algo: offpac, settings: {<<: *paper_rule, max_importance_ratio: null}}
      stochastic_ac, paper rule: {algo: stochastic_ac, settings: *paper_rule}
      copdac, natural: {algo: copdac, settings: {natural: true}}
      copdac_gq:
      opdac:
      sarsa_dac:
      reinforce:
  - envs: [sb3_dpg/Pendulum-v0]
    seeds: 30
    steps: 500000
    evaluations: 10
    eval_episodes: 1
    settings: *tiles
    agents: *tile_coded
  - envs: [sb3_dpg/PuddleWorld-v0]
    seeds: 30
    steps: 500000
    evaluations: 10
    eval_episodes: 10
    settings: {<<: *tiles, gamma: 0.999}
    agents: *tile_coded

  - envs: [sb3_dpg/OctopusArm-v0]
    seeds: 10
    steps: 300000
    evaluations: 15
    eval_episodes: 1
    settings:
      policy: MlpPolicy
      policy_kwargs: {net_arch: {pi: [8], vf: [40]}, activation_fn: sigmoid}
    agents:
      copdac:
      copdac, paper rule: {algo: copdac, settings: *paper_rule}
      copdac, natural: {algo: copdac, settings: {natural: true}}
      copdac_gq:
