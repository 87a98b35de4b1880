# `make docs` copies the pages to docs_dir as they lie in the repository, so links work in both.
# It turns each notebook into a page, and Zensical then builds the site from this file.
site_name: icljax
docs_dir: build/manual
site_dir: build/site
strict: true
exclude_docs: "*.py"
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
theme:
  font: false
  features: [content.code.copy, navigation.sections, toc.follow]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.arithmatex: {generic: true}
  - toc: {permalink: true, slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}}
extra_javascript:
  - docs/site/math.js
  - https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-mml-chtml.js
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            force_inspection: true  # the classes become dataclasses as they are defined
            extensions: [docs/site/docstrings.py]
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
              returns_multiple_items: false  # a Returns section is one piece of prose
            docstring_section_style: list
            filters: public
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
nav:
  - Home: README.md
  - Manual:
      - docs/first-prediction.md
      - docs/accuracy.md
      - docs/kernels.md
      - docs/constructions.md
      - docs/evaluation.md
      - docs/training.md
      - docs/long-runs.md
      - docs/classification.md
      - docs/sequences.md
      - docs/recurrent.md
      - docs/transformer.md
      - docs/probing.md
      - docs/interventions.md
      - docs/own-construction.md
      - docs/layers.md
  - Notebooks:
      - notebooks/1-tour.md
      - notebooks/2-your-own-construction.md
      - notebooks/3-pretrain-and-probe.md
      - notebooks/4-posterior-predictive.md
      - notebooks/5-local-polynomials.md
      - notebooks/6-adaptivity.md
      - notebooks/7-fresh-symbols.md
      - notebooks/8-classification.md
      - notebooks/9-interventions.md
      - notebooks/10-sequences.md
  - Reference:
      - docs/reference/api.md
      - docs/reference/troubleshooting.md
      - docs/reference/limits.md
      - docs/reference/predictions.md
      - docs/reference/priors.md
      - docs/reference/solvers.md
      - docs/reference/estimators.md
      - docs/reference/scikit-learn.md
      - docs/reference/networks.md
      - docs/reference/extending.md
      - docs/reference/export.md
      - docs/reference/command-line.md
      - docs/reference/files.md
      - docs/reference/devices.md
      - docs/reference/speed.md
  - Reports on papers:
      - docs/papers/experiments.md
      - docs/papers/posterior-predictive.md
      - docs/papers/local-polynomial.md
      - docs/papers/adaptivity.md
      - docs/papers/symbols.md
      - docs/papers/classification.md
      - docs/papers/linear-regression.md
      - docs/papers/dynamics.md
      - docs/papers/markov-chains.md
      - docs/papers/recurrent-layers.md
  - The project:
      - CHANGELOG.md
      - docs/contributing.md
      - docs/internals.md
