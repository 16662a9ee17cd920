title: Lillicrap et al. 2016
about: >-
  The paper's Figure 2 and Table 1 on the most similar current envs, at 200k steps where it ran up to 2.5M. A score of 0 is a
  uniformly random policy's return, and 1 that of model-predictive control by the cross-entropy method. From pixels the
  action joins the critic at the first dense layer, or with "later action" at the second.
baseline: ddpg_bn, targets only
scored_as: # the envs with normalized scores, and their pixel versions
  Pusher-v5: []
  sb3_dpg/PuckArm-v0: []
  sb3_dpg/Cart-v0: []
  InvertedPendulum-v5: [sb3_dpg/InvertedPendulumPixels-v0]
  sb3_dpg/CartpoleParallelDouble-v0: []
  InvertedDoublePendulum-v5: []
  HalfCheetah-v5: []
  sb3_dpg/FixedReacher3-v0: []
  sb3_dpg/FixedReacher2-v0: []
  sb3_dpg/FixedReacher1-v0: []
  sb3_dpg/HardCheetah-v0: []
  Hopper-v5: []
  Pendulum-v1: [sb3_dpg/PendulumPixels-v0]
  Reacher-v5: [sb3_dpg/ReacherPixels-v0]
  sb3_dpg/Reacher1-v0: []
  Walker2d-v5: []
  sb3_dpg/DmStacker-v0: []
  sb3_dpg/DmLiftBrick-v0: []
  sb3_dpg/DmCartpoleSwingup-v0: []
  sb3_dpg/DmCartpoleThreePoles-v0: []
  sb3_dpg/DmFixedBringBall-v0: []
  sb3_dpg/DmBringBall-v0: []
  sb3_dpg/DmQuadrupedWalk-v0: []
  sb3_dpg/DmFixedReachSite-v0: []
  sb3_dpg/DmReachSite-v0: []
table_1: # each task's nearest env, and the paper's mean and best scores; those of torcs are raw returns
  blockworld1:
    {env: sb3_dpg/DmStacker-v0, lowd: [1.156, 1.511], pix: [0.466, 1.299], cntrl: [-0.080, 1.260]}
  blockworld3da:
    {env: sb3_dpg/DmLiftBrick-v0, lowd: [0.340, 0.705], pix: [0.889, 2.225], cntrl: [-0.139, 0.658]}
  canada:
    {env: Pusher-v5, lowd: [0.303, 1.735], pix: [0.176, 0.688], cntrl: [0.125, 1.157]}
  canada2d:
    {env: sb3_dpg/PuckArm-v0, lowd: [0.400, 0.978], pix: [-0.285, 0.119], cntrl: [-0.045, 0.701]}
  cart:
    {env: sb3_dpg/Cart-v0, lowd: [0.938, 1.336], pix: [1.096, 1.258], cntrl: [0.343, 1.216]}
  cartpole:
    {env: sb3_dpg/DmCartpoleSwingup-v0, lowd: [0.844, 1.115], pix: [0.482, 1.138], cntrl: [0.244, 0.755]}
  cartpoleBalance:
    {env: InvertedPendulum-v5, lowd: [0.951, 1.000], pix: [0.335, 0.996], cntrl: [-0.468, 0.528]}
  cartpoleParallelDouble:
    {env: sb3_dpg/CartpoleParallelDouble-v0, lowd: [0.549, 0.900], pix: [0.188, 0.323], cntrl: [0.197, 0.572]}
  cartpoleSerialDouble:
    {env: InvertedDoublePendulum-v5, lowd: [0.272, 0.719], pix: [0.195, 0.642], cntrl: [0.143, 0.701]}
  cartpoleSerialTriple:
    {env: sb3_dpg/DmCartpoleThreePoles-v0, lowd: [0.736, 0.946], pix: [0.412, 0.427], cntrl: [0.583, 0.942]}
  cheetah:
    {env: HalfCheetah-v5, lowd: [0.903, 1.206], pix: [0.457, 0.792], cntrl: [-0.008, 0.425]}
  fixedReacher:
    {env: sb3_dpg/FixedReacher3-v0, lowd: [0.849, 1.021], pix: [0.693, 0.981], cntrl: [0.259, 0.927]}
  fixedReacherDouble:
    {env: sb3_dpg/FixedReacher2-v0, lowd: [0.924, 0.996], pix: [0.872, 0.943], cntrl: [0.290, 0.995]}
  fixedReacherSingle:
    {env: sb3_dpg/FixedReacher1-v0, lowd: [0.954, 1.000], pix: [0.827, 0.995], cntrl: [0.620, 0.999]}
  gripper:
    {env: sb3_dpg/DmFixedBringBall-v0, lowd: [0.655, 0.972], pix: [0.406, 0.790], cntrl: [0.461, 0.816]}
  gripperRandom:
    {env: sb3_dpg/DmBringBall-v0, lowd: [0.618, 0.937], pix: [0.082, 0.791], cntrl: [0.557, 0.808]}
  hardCheetah:
    {env: sb3_dpg/HardCheetah-v0, lowd: [1.311, 1.990], pix: [1.204, 1.431], cntrl: [-0.031, 1.411]}
  hopper:
    {env: Hopper-v5, lowd: [0.676, 0.936], pix: [0.112, 0.924], cntrl: [0.078, 0.917]}
  hyq:
    {env: sb3_dpg/DmQuadrupedWalk-v0, lowd: [0.416, 0.722], pix: [0.234, 0.672], cntrl: [0.198, 0.618]}
  movingGripper:
    {env: null, lowd: [0.474, 0.936], pix: [0.480, 0.644], cntrl: [0.416, 0.805]}
  pendulum:
    {env: Pendulum-v1, lowd: [0.946, 1.021], pix: [0.663, 1.055], cntrl: [0.099, 0.951]}
  reacher:
    {env: Reacher-v5, lowd: [0.720, 0.987], pix: [0.194, 0.878], cntrl: [0.231, 0.953]}
  reacher3daFixedTarget:
    {env: sb3_dpg/DmFixedReachSite-v0, lowd: [0.585, 0.943], pix: [0.453, 0.922], cntrl: [0.204, 0.631]}
  reacher3daRandomTarget:
    {env: sb3_dpg/DmReachSite-v0, lowd: [0.467, 0.739], pix: [0.374, 0.735], cntrl: [-0.046, 0.158]}
  reacherSingle:
    {env: sb3_dpg/Reacher1-v0, lowd: [0.981, 1.102], pix: [1.000, 1.083], cntrl: [1.010, 1.083]}
  walker2d:
    {env: Walker2d-v5, lowd: [0.705, 1.573], pix: [0.944, 1.476], cntrl: [0.393, 1.397]}
  # These scores are from a secondary source, in which the first may lack a minus sign.
  torcs:
    {env: sb3_dpg/Racetrack-v0, lowd: [398.385, 1840.036], pix: [-401.911, 1876.284], cntrl: [-911.034, 1961.600]}
figures:
  From states: &states
    - Pusher-v5
    - sb3_dpg/PuckArm-v0
    - sb3_dpg/Cart-v0
    - InvertedPendulum-v5
    - sb3_dpg/CartpoleParallelDouble-v0
    - InvertedDoublePendulum-v5
    - HalfCheetah-v5
    - sb3_dpg/FixedReacher3-v0
    - sb3_dpg/FixedReacher2-v0
    - sb3_dpg/FixedReacher1-v0
    - sb3_dpg/HardCheetah-v0
    - Hopper-v5
    - Pendulum-v1
    - Reacher-v5
    - sb3_dpg/Reacher1-v0
    - Walker2d-v5
  dm_control: &dm_control # these and the racetrack need the table1 extra
    - sb3_dpg/DmStacker-v0
    - sb3_dpg/DmLiftBrick-v0
    - sb3_dpg/DmCartpoleSwingup-v0
    - sb3_dpg/DmCartpoleThreePoles-v0
    - sb3_dpg/DmFixedBringBall-v0
    - sb3_dpg/DmBringBall-v0
    - sb3_dpg/DmQuadrupedWalk-v0
    - sb3_dpg/DmFixedReachSite-v0
    - sb3_dpg/DmReachSite-v0
  Driving: &driving [sb3_dpg/Racetrack-v0]
  From pixels: &pixels [sb3_dpg/PendulumPixels-v0, sb3_dpg/InvertedPendulumPixels-v0, sb3_dpg/ReacherPixels-v0]
groups:
  - &from_states
    envs: *states
    seeds: 3
    steps: 200000
    agents:
      ddpg_bn:
      ddpg_bn, targets only: {algo: ddpg_bn, settings: {batch_norm: false}}
      ddpg_bn, batch norm only: {algo: ddpg_bn, settings: {target_networks: false}}
  - {<<: *from_states, envs: *dm_control}
  - {<<: *from_states, envs: *driving, evaluations: 10, eval_episodes: 3} # a step takes about 20 ms
  - envs: *pixels
    seeds: 3
    steps: 33333 # with an action repeat of 3
    settings: {tau: 0.001, gamma: 0.99, critic_l2: 0.01} # the paper's
    agents:
      ddpg_bn: {settings: {policy_kwargs: {action_layer: 0}}}
      ddpg_bn, later action: {algo: ddpg_bn, settings: {policy_kwargs: {action_layer: 1}}}
