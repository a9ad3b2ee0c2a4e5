# MPE agents cover landmarks (needs the pettingzoo extra).
env: graphrl.integrations.mpe:simple_spread
env_args: {agents: 3, landmarks: true}
algorithm:
  name: ppo
  frames_per_batch: 1600
  minibatch_size: 200
  epochs: 5
  lr: 2.0e-3
  gamma: 0.95
  lmbda: 0.8
  entropy_coeff: 0.01
encoder: {hidden: 64, depth: 2}
frames: 250_000
num_envs: 64
validations: 5
validation_episodes: 64
