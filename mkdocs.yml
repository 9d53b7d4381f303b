site_name: lightning_collate
site_description: Fast, exact batching of variable-size data for PyTorch Lightning
strict: true
use_directory_urls: false  # so that site/index.html opens from disk
exclude_docs: /build/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

hooks: [docs/build/pages.py]
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences, toc: {permalink: true}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/build/signatures.py]
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start here: index.md
  - Your own project:
      - moving.md
      - recipes.md
      - collate.md
      - batching.md
      - datamodules.md
      - other-trainers.md
      - guarantees.md
  - Tasks:
      - tasks.md
      - language-models.md
      - images.md
      - detection.md
      - own-task.md
  - Data:
      - formats.md
      - scores.md
      - streams.md
  - Runs:
      - command-line.md
      - checkpoints.md
      - sweeps.md
  - Figures:
      - performance.md
      - results.md
  - API reference:  # docs/build/pages.py writes these pages
      - api/core.md
      - api/datamodules.md
      - api/loading.md
      - api/models.md
      - api/training.md
