site_name: Tilax
site_description: A compiler that runs Pallas kernels at native speed on CPUs and NVIDIA GPUs
use_directory_urls: false  # The site can then be read from a folder, with no server.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_source: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - tutorial.md
  - differences.md
  - libraries.md
  - limits.md
  - performance.md
  - Writing kernels:
      - language.md
      - mistakes.md
      - operations.md
      - numerics.md
      - dialects.md
      - copies.md
      - mosaic-gpu.md
      - derivatives.md
      - fusion.md
      - fusibles.md
  - Ready-made:
      - ops.md
      - gpt2.md
  - Tools:
      - debugging.md
      - eager.md
      - explain.md
      - autotune.md
      - exports.md
      - configuration.md
  - Devices:
      - gpu.md
      - gpu-testing.md
      - sharding.md
      - teams.md
      - placement.md
  - API reference:
      - api/tilax.md
      - api/tpu.md
      - api/triton.md
      - api/mosaic_gpu.md
      - api/fuser.md
      - api/compute_on.md
      - api/ops.md
  - Developing Tilax:
      - contributing.md
      - internals.md
