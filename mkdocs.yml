site_name: alfcore
site_description: Reinforcement learning on torch and Gymnasium in which features combine
site_dir: build/site
strict: true
use_directory_urls: false  # so that the site can be read from the disk
exclude_docs: /hooks/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start here:
      - index.md
      - your-environment.md
      - auto.md
      - concepts.md
      - glossary.md
      - migrating.md
      - upgrading.md
  - Guides:
      - Step by step:
          - guides/environment.md
          - guides/result.md
          - guides/algorithm.md
          - guides/tests.md
      - The world:
          - environments.md
          - simulators.md
          - sets-and-graphs.md
      - Training and after:
          - training.md
          - runs.md
          - warm-starts.md
          - experiments.md
          - actors.md
          - compiling.md
      - Building:
          - networks.md
          - replay.md
          - extending.md
          - testing.md
          - contributing.md
  - Algorithms:
      - algorithms.md
      - multi-agent.md
      - data.md
      - search.md
      - models.md
      - agents.md
      - support.md
  - Reference:  # hooks/reference.py adds a page for each package
      - reference.md
      - formats.md
  - benchmarks.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [site.css]

hooks:
  - docs/hooks/formulas.py
  - docs/hooks/reference.py
  - docs/hooks/repository.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false}
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
