title: COPDAC with MlpPolicy
about: Learning online. Swimmer has a tuned Zoo entry, and the other runs use the class defaults. The MuJoCo suite has locomotion.
groups:
  - envs: [Swimmer-v5]
    seeds: 10
    evaluations: 10
    eval_episodes: 5
    agents:
      copdac:
  - envs: [Pendulum-v1, InvertedDoublePendulum-v5, HalfCheetah-v5]
    seeds: 5
    steps: 200000
    evaluations: 4
    agents:
      copdac, class defaults: {algo: copdac}
      copdac_gq, class defaults: {algo: copdac_gq}
      stochastic_ac, class defaults: {algo: stochastic_ac}
  - envs: [Humanoid-v5]
    seeds: 5
    steps: 2000000
    evaluations: 10
    eval_episodes: 5
    agents:
      copdac, class defaults: {algo: copdac}
