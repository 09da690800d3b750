site_name: mvh
site_description: Multi-view learning with energy-based models, in JAX
site_dir: build/site
use_directory_urls: false
exclude_docs: "*.py\n__pycache__/"
hooks: [docs/generate.py]
watch: [README.md, mvh, zoo]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.top]
extra:
  generator: false

markdown_extensions:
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
  - Start: [getting-started.md, tutorial.md, gallery.md]
  - Using models: [estimators.md, labels.md, time-series.md, files.md, command-line.md, evaluation.md, datasets.md]
  - The zoo: [models.md, stacks.md, baselines.md]
  - Your own models: [defining-a-model.md, families.md, training.md, likelihood.md, testing.md, extending.md]
  - Scale: [speed.md, devices.md, export.md]
  - Results: [benchmark.md, paper.md]
  - reference.md
