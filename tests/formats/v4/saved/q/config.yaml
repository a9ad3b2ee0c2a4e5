# A graphrl run, format version 1.
env: tests.formats.envs:Everything
env_args: {}
algorithm:
  name: own_loop
  shared_groups: true
  actors:
  - network: q
encoder:
  hidden: 4
  depth: 1
  conv: sage
  reverse: false
normalize: false
frames: 0
