site_name: Winnow
docs_dir: ../../build/pages
site_dir: ../../build/site
use_directory_urls: false
theme: { name: material, font: false, features: [navigation.sections, content.code.copy] }
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, { toc: { permalink: true } }]
exclude_docs: "!templates/"

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../../client/python]
          options:
            allow_inspection: false
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - README.md
  - Understand: [docs/how-it-works.md, docs/performance.md, docs/quality.md]
  - Use:
      - docs/vllm.md
      - docs/transformers.md
      - docs/library.md
      - docs/selection.md
      - docs/verified.md
      - docs/prefill.md
  - Call a server:
      - docs/remote-pages.md
      - docs/clients.md
      - docs/host-tier.md
      - docs/export.md
      - docs/operators.md
  - Run a server:
      - docs/server.md
      - docs/deployment.md
      - docs/security.md
      - docs/fleets.md
      - docs/monitoring.md
  - Reference:
      - reference/python.md
      - C++: reference/cpp/annotated.html
      - Protocol: reference/protocol/winnow.v1.html
  - Change it:
      - docs/architecture.md
      - docs/kernels.md
      - docs/operator-performance.md
      - docs/development.md
      - CHANGELOG.md
