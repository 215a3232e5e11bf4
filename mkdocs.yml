site_name: pyrouq
site_description: Uncertainty quantification on Pyro
# The site loads nothing from the network, and its pages open from disk: site/index.html.
# The manual's formulas are Unicode text, which reads the same in help() and on a git host. Those of
# the course are LaTeX, typeset as MathML by the build. Neither needs a script.
use_directory_urls: false
hooks: [docs/.hooks/pages.py, docs/.hooks/formulas.py]
extra_css: [stylesheets/course.css]
watch: [tutorials, models]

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
  - pymdownx.arithmatex: {generic: true, inline_syntax: [dollar], block_syntax: [dollar]}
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

# Each is linked from its lesson, or from the gallery's table.
not_in_nav: |
  /tutorials/solutions/*.md
  /models/*.md

nav:
  - Start:
      - index.md
      - getting-started.md
      - choosing.md
      - sharp-bits.md
  - Course:
      - Outline: tutorials/README.md
      - tutorials/01_kinds_of_uncertainty.md
      - tutorials/02_predicting_a_distribution.md
      - tutorials/03_a_bnn_by_hand.md
      - tutorials/04_your_own_priors.md
      - tutorials/05_one_model_every_method.md
      - tutorials/06_diagnostics.md
      - tutorials/07_classes.md
      - tutorials/08_evidential_heads.md
      - tutorials/09_gaussian_processes.md
      - tutorials/10_a_trained_net.md
      - tutorials/11_calibration_and_conformal.md
      - tutorials/12_a_whole_study.md
      - tutorials/13_your_own_model.md
      - tutorials/teaching.md
  - How to:
      - data.md
      - real-data.md
      - networks.md
      - priors.md
      - heads.md
      - gaussian-processes.md
      - pyro-models.md
      - models/README.md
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
