site_name: graphrl
theme: readthedocs
nav:
  - index.md
  - concepts.md
  - envs.md
  - choices.md
  - games.md
  - training.md
  - data.md
  - solving.md
  - controller.md
  - export.md
  - algorithms.md
  - replay.md
  - torchrl.md
  - adapters.md
  - frameworks.md
  - tasks.md
  - traffic.md
  - scaling.md
  - formats.md
  - results.md
  - speed.md
  - architecture.md
  - api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            filters: ["!^_"]
