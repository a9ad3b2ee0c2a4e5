site_name: graphrl
theme: readthedocs
exclude_docs: "*.py"
validation:
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - concepts.md
  - envs.md
  - adapters.md
  - data.md
  - networks.md
  - training.md
  - scaling.md
  - search.md
  - deploying.md
  - torchrl.md
  - tasks.md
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
            show_root_toc_entry: false
            show_source: false
            show_bases: false
            heading_level: 3
            filters: ["!^_"]
            extensions: [docs/train_settings.py]
