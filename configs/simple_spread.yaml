# MPE agents cover landmarks (needs the pettingzoo extra).
env: graphrl.integrations.mpe:simple_spread
env_args: {agents: 4}
algorithm:
  name: ppo
  frames_per_batch: 800
  minibatch_size: 100
  epochs: 4
  lr: 3.0e-3
  gamma: 0.9
  lmbda: 0.6
  entropy_coeff: 0.005
encoder: {hidden: 48, depth: 2, conv: sage, reverse: false, whole: null, derived: []}
frames: 400_000
num_envs: 32
validations: 3
validation_episodes: 64
