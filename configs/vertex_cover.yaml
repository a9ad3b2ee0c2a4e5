# Minimum vertex cover: pick nodes until no edge is left.
env: graphrl.tasks:VertexCover
env_args: {nodes: [30, 50]}
validation_args: {nodes: [100, 200]}
algorithm:
  name: ppo
  frames_per_batch: 2048
  minibatch_size: 256
  epochs: 2
  lr: 2.0e-3
  gamma: 1.0
  lmbda: 0.8
  entropy_coeff: 0.003
  pooling: sum
encoder: {hidden: 32, depth: 4, conv: sage, reverse: false, whole: null, derived: []}
frames: 200_000
num_envs: 128
validations: 8
validation_episodes: 64
