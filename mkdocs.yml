site_name: mvh
site_description: Multi-view learning with energy-based models, in JAX
site_dir: build/site
use_directory_urls: false
exclude_docs: "*.py\n*.toml\n__pycache__/"
hooks: [docs/generate.py]
watch: [README.md, mvh, zoo]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.top]
extra:
  generator: false

markdown_extensions:
  - pymdownx.arithmatex: { generic: true } # docs/generate.py turns its output into MathML
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 2 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_missing_types: false, warn_unknown_params: false } # "a, b:" documents two
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

# docs/generate.py makes index.md from the README, and adds the API reference.
nav:
  - index.md
  - Tutorials:
      - tutorials/getting-started.md
      - tutorials/leukaemia.md
      - tutorials/defining-a-model.md
  - How-to:
      - how-to/factors.md
      - how-to/columns.md
      - how-to/labels.md
      - how-to/time-series.md
      - how-to/evaluation.md
      - how-to/training.md
      - how-to/terms.md
      - how-to/sampling.md
      - how-to/likelihood.md
      - how-to/adding-a-family.md
      - how-to/testing.md
      - how-to/extending.md
      - how-to/devices.md
      - how-to/export.md
      - how-to/contributing.md
  - Explanation:
      - explanation/architecture.md
      - explanation/models.md
      - explanation/stacks.md
      - explanation/inference.md
      - explanation/baselines.md
      - explanation/results.md
  - Reference:
      - reference/gallery.md
      - reference/estimators.md
      - reference/families.md
      - reference/files.md
      - reference/command-line.md
      - reference/datasets.md
      - reference/public-names.md
      - reference/glossary.md
