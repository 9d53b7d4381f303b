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
  - Collating:
      - recipes.md
      - collate.md
      - mixup.md
      - peers.md
  - Training:
      - command-line.md
      - sweeps.md
      - tasks.md
      - language-models.md
      - formats.md
      - scores.md
      - input-limits.md
      - checkpoints.md
  - Images:
      - pretrained.md
      - detection.md
      - image-speed.md
  - Large data:
      - streams.md
      - remote-data.md
      - mixtures.md
  - Your own data and tasks:
      - datamodules.md
      - global-batches.md
      - rows.md
      - own-task.md
      - other-trainers.md
      - guarantees.md
  - Figures:
      - performance.md
      - results.md
  - API reference:  # docs/build/pages.py writes these pages
      - api/core.md
      - api/datamodules.md
      - api/loading.md
      - api/models.md
      - api/training.md
