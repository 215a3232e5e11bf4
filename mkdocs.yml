site_name: pyrouq
site_description: Uncertainty quantification on Pyro
# The site loads nothing from the network, and its pages open from disk: site/index.html.
# Formulas are Unicode text, so they need no script, and read the same in help() and on a git host.
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
      toggle: {icon: material/weather-night, name: Dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
      toggle: {icon: material/weather-sunny, name: Light}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - tables
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      custom_templates: docs/.templates
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            heading_level: 3
            members: false
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - index.md
      - getting-started.md
      - choosing.md
      - sharp-bits.md
  - How to:
      - data.md
      - real-data.md
      - networks.md
      - priors.md
      - heads.md
      - gaussian-processes.md
      - pyro-models.md
      - extending.md
      - predictions.md
      - answers.md
      - diagnostics.md
      - checks.md
      - plots.md
      - posthoc.md
      - sequential-design.md
      - cli.md
      - files.md
      - scikit-learn.md
      - scaling.md
  - Reference:
      - reference/fitting.md
      - reference/models.md
      - reference/methods.md
      - reference/checks.md
      - reference/tools.md
      - compatibility.md
      - datasets.md
      - papers.md
  - How it works:
      - samplers.md
      - variational.md
      - laplace.md
      - ensembles.md
      - architecture.md
      - benchmarks.md
