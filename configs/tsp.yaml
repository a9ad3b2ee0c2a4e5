# Travelling salesman: imitate PyVRP's tours, one city a step.
env: graphrl.tasks:TSP
validation_args: {cities: [50, 200]}
instances: graphrl.tasks:random_map
algorithm:
  name: imitation
  solutions: graphrl.tasks:short_tour
  frames_per_batch: 8192
  minibatch_size: 128
  lr: 2.0e-3
encoder: {hidden: 64, depth: 4, conv: sage, reverse: false, whole: null, derived: []}
normalize: false  # the env scales its own features
seconds: 1140
num_envs: 256
validations: 1
validation_episodes: 64
