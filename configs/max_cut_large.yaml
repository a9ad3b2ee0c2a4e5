# Weighted max cut for large graphs: move many nodes a step, and learn to anneal.
env: graphrl.tasks:ParallelMaxCut
env_args: {nodes: [32, 64]}
algorithm:
  name: ppo
  frames_per_batch: 2048
  minibatch_size: 256
  epochs: 1
  lr: 5.0e-3
  gamma: 0.92
  lmbda: 0.8
  clip_epsilon: 0.5  # the ratio is that of all nodes together
  entropy_coeff: 0.135  # the temperature; results are sensitive to it
  critic_coeff: 0.1
encoder: {hidden: 16, depth: 1, conv: sage, reverse: false, whole: null, derived: []}
normalize: false  # the env scales its own features
frames: 300_000
num_envs: 64
validations: 1  # a greedy episode says little about a policy that explores by sampling
