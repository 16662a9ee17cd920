title: The paper's DDPG in long runs
about: The published figures are Fujimoto et al.'s (2018) for the 2016 hyperparameters, as the best evaluation within 1M steps.
published:
  HalfCheetah-v5: {DDPG: 3306}
  Hopper-v5: {DDPG: 2020}
groups:
  - envs: [InvertedPendulum-v5]
    seeds: 5
    steps: 150000
    evaluations: 15
    agents:
      ddpg_bn:
  - envs: [HalfCheetah-v5]
    seeds: 3
    steps: 300000
    evaluations: 15
    agents:
      ddpg_bn:
  - envs: [Hopper-v5]
    seeds: 3
    steps: 500000
    agents:
      ddpg_bn:
