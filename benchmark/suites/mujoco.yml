title: MuJoCo
about: SB3's and SBX's algorithms use the Zoo's entries for the v4 envs.
baseline: td3
published: # from their authors' curves
  HalfCheetah-v5: {TD3 at 300k: 7697, MR.Q at 300k: 10835}
  Hopper-v5: {TD3 at 300k: 2410, MR.Q at 300k: 2469}
  Walker2d-v5: {TD3 at 300k: 3335, MR.Q at 300k: 4509}
  Ant-v5: {TD3 at 300k: 1953, MR.Q at 300k: 4674}
groups:
  - envs: [HalfCheetah-v5, Hopper-v5, Walker2d-v5, Ant-v5]
    seeds: 3
    agents:
      td3: {steps: 100000}
      ddpg: {steps: 100000}
      sac: {steps: 100000}
      sbx_sac: {steps: 100000}
      sbx_crossq: {steps: 100000}
      ppo: {steps: 1000000}
      td3_ln: {steps: 300000, evaluations: 60}
      td3_ln, class defaults: {algo: td3_ln, steps: 300000, evaluations: 60}
      ddpg_bn: {steps: 300000, evaluations: 15}
      copdac: {steps: 1000000, eval_episodes: 5, seeds: 5}
      copdac_gq: {steps: 1000000, eval_episodes: 5, seeds: 5}
      stochastic_ac: {steps: 1000000, eval_episodes: 5, seeds: 5}
