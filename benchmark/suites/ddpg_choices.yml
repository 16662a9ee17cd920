title: Details that the DDPG paper leaves unspecified
about: >-
  On tuning seeds and 96-64 networks. Eight agents form a half fraction of a 2 x 2 x 2 x 2 design. A label gives the weight
  decay, the targets' statistics, and any use of running statistics in dQ/da or of a momentum of 0.1. Three more
  agents differ from the defaults only in `target_statistics`.
baseline: L2 unnormalized, polyak
groups:
  - envs: [InvertedPendulum-v5, HalfCheetah-v5, Hopper-v5]
    algo: ddpg_bn
    seeds: [100]
    steps: 100000
    evaluations: 10
    eval_episodes: 5
    settings:
      decoupled_weight_decay: false
      l2_scope: unnormalized_weights
      policy_kwargs: {net_arch: [96, 64]}
    agents:
      L2 unnormalized, polyak:
        settings: {target_statistics: polyak}
      L2 unnormalized, polyak, running dQ, momentum:
        settings: {target_statistics: polyak, dq_da_statistics: running, policy_kwargs: {net_arch: [96, 64], batch_norm_momentum: 0.1}}
      L2 unnormalized, batch, momentum:
        settings: {target_statistics: batch, policy_kwargs: {net_arch: [96, 64], batch_norm_momentum: 0.1}}
      L2 unnormalized, batch, running dQ:
        settings: {target_statistics: batch, dq_da_statistics: running}
      decoupled, polyak, momentum:
        settings: {target_statistics: polyak, decoupled_weight_decay: true, l2_scope: all, policy_kwargs: {net_arch: [96, 64], batch_norm_momentum: 0.1}}
      decoupled, polyak, running dQ:
        settings: {target_statistics: polyak, decoupled_weight_decay: true, l2_scope: all, dq_da_statistics: running}
      decoupled, batch:
        settings: {target_statistics: batch, decoupled_weight_decay: true, l2_scope: all}
      decoupled, batch, running dQ, momentum:
        settings: {target_statistics: batch, decoupled_weight_decay: true, l2_scope: all, dq_da_statistics: running, policy_kwargs: {net_arch: [96, 64], batch_norm_momentum: 0.1}}
  - envs: [Pendulum-v1, InvertedPendulum-v5]
    algo: ddpg_bn
    seeds: [101, 102]
    steps: 80000
    evaluations: 8
    eval_episodes: 5
    settings:
      policy_kwargs: {net_arch: [96, 64]}
    agents:
      observations targets:
        settings: {target_statistics: observations}
      polyak targets:
        settings: {target_statistics: polyak}
      batch targets:
        settings: {target_statistics: batch}
