# Minimum vertex cover for large graphs: score all nodes, and decide many at once.
env: graphrl.tasks:VertexCover
env_args: {nodes: [40, 200], family: wide, scored: true}
validation_args: {nodes: 500}
algorithm:
  name: imitation
  expert: graphrl.tasks:cover_expert
  dagger: true
  frames_per_batch: 1024
  minibatch_size: 32
  lr: 3.0e-3
encoder: {hidden: 32, depth: 6, conv: sage, reverse: false, whole: null, derived: []}
frames: 100_000
num_envs: 128
validations: 4
validation_episodes: 32
