site_name: marl-llm
site_description: Reinforcement learning for teams of language-model agents
site_dir: build/site
use_directory_urls: false # so that the pages also open straight from the disk
strict: true
exclude_docs: /site/*.py
hooks: [docs/site/hooks.py]
watch: [marl_llm]
extra_css: [site/style.css]
extra: {generator: false}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the system's fonts, so that a page asks no other host for anything
  icon: {logo: material/account-group}
  favicon: images/icon.svg
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light}

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search:
      separator: '[\s\-.,:=/()\[\]"`]+' # finds `group_size` within `algorithm.group_size`
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            # The fields of a named tuple or a pydantic model are arguments, though no signature shows them.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 96
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: index.md
  - Tutorials:
      - first_run.md
      - first_environment.md
      - first_program.md
      - first_table.md
      - coming_from.md
  - How-to guides:
      - Train and evaluate:
          - runs.md
          - evaluation.md
          - rollouts.md
          - sweeps.md
          - export.md
          - kvcomm.md
      - Bring your own task:
          - environments.md
          - formats.md
          - problems.md
          - tools.md
          - pictures.md
          - programs.md
          - games.md
      - Change how it learns:
          - extending.md
          - supervised.md
          - teachers.md
          - recipes.md
      - Models and hardware:
          - models.md
          - scaling.md
  - Concepts:
      - concepts.md
      - advantages.md
      - algorithms.md
      - failures.md
  - Reference:
      - Runs:
          - configuration.md
          - metrics.md
      - Python API:
          - marl_llm: api/marl_llm.md
          - api/tasks.md
      - Environments:
          - envs/grids.md
          - envs/math.md
          - Code: envs/code.md
          - envs/tool_teams.md
          - Visual-ARFT: envs/visual_arft.md
          - envs/games.md
      - Graders:
          - grading.md
          - sandbox.md
      - Measurements:
          - results.md
          - performance.md
  - Development:
      - architecture.md
      - contributing.md
