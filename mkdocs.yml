site_name: graphrl
theme: readthedocs
exclude_docs: "*.py"
nav:
  - index.md
  - tutorial.md
  - concepts.md
  - Guides:
      - envs.md
      - networks.md
      - data.md
      - algorithms.md
      - controller.md
      - troubleshooting.md
  - Envs:
      - choices.md
      - games.md
      - adapters.md
  - Training:
      - training.md
      - solving.md
      - search.md
      - routing.md
      - commands.md
      - scaling.md
  - Other tools:
      - torchrl.md
      - replay.md
      - frameworks.md
      - export.md
  - Tasks:
      - tasks.md
      - tasks/vertex_cover.md
      - tasks/max_cut.md
      - tasks/tsp.md
      - tasks/job_shop.md
      - tasks/flexible_job_shop.md
      - tasks/swarm.md
      - tasks/routing.md
      - tasks/traffic.md
      - tasks/particles.md
      - files.md
  - Reference:
      - results.md
      - speed.md
      - formats.md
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
            extensions: [docs/train_settings.py]
