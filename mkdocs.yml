site_name: tinynet
site_description: The fastest and simplest way to train and ship a small neural network
site_dir: build/site
use_directory_urls: false # so that the site also works from a folder, without a server
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: | # the source files that pages link to
  /*
  !/docs/

hooks: [tools/site/pages.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md]

theme: { name: readthedocs, highlightjs: false, navigation_depth: 2 }
extra_css: [tools/site/style.css]

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [tools/site/public_names.py]
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            heading_level: 3
            line_length: 110
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: README.md
  - docs/guide.md
  - docs/examples.md
  - docs/switching.md
  - Building:
      - docs/layers.md
      - docs/recurrent.md
      - docs/attention.md
      - docs/derivatives.md
      - docs/pictures.md
  - Training:
      - docs/data.md
      - docs/training.md
      - docs/augmentation.md
      - docs/fine-tuning.md
      - docs/tables.md
  - Shipping:
      - docs/files.md
      - docs/int8.md
      - docs/export.md
      - docs/onnx-import.md
      - docs/c.md
      - docs/command-line.md
  - Machines:
      - docs/platforms.md
      - docs/performance.md
      - docs/vulkan.md
  - Reference:
      - docs/api.md
      - docs/architecture.md
      - CHANGELOG.md
  - Internals:
      - docs/internals/overview.md
      - docs/internals/convolution.md
      - docs/internals/cpu.md
      - docs/internals/vulkan.md
      - docs/internals/loops.md
      - docs/internals/adding_an_op.md
      - docs/internals/glossary.md
      - CONTRIBUTING.md
