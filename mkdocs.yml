site_name: cupyattn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
hooks: [docs/root_pages.py]
watch: [README.md, CONTRIBUTING.md, cupyattn]
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Overview: index.md
  - guide.md
  - torch.md
  - transformers.md
  - distributed.md
  - migrating.md
  - api.md
  - support.md
  - limits.md
  - performance.md
  - design.md
  - CONTRIBUTING.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            heading_level: 3
            line_length: 90
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false
