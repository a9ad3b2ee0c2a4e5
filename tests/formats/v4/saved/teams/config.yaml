# A graphrl run, format version 1.
env: tests.formats.every_algorithm:Teams
env_args:
  continuous: false
algorithm:
  name: own_loop
  shared_groups: true
  actors:
  - network: actor
    memory: true
  - network: q
encoder:
  hidden: 4
  depth: 1
  conv: sage
  reverse: false
normalize: false
frames: 0
