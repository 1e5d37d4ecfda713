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
  - functions.md
  - eight-bits.md
  - weights.md
  - torch.md
  - transformers.md
  - models.md
  - regression.md
  - distributed.md
  - migrating.md
  - compiling.md
  - api.md
  - support.md
  - limits.md
  - performance.md
  - measurements.md
  - changelog.md
  - design.md
  - CONTRIBUTING.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: public  # the names in `__all__`
            members_order: [__all__, source]
            docstring_style: numpy
            # Both would object to an entry with several names.
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            extensions: [docs/docstring_extension.py]
            docstring_section_style: list
            separate_signature: true
            show_overloads: false  # those of the stub hide the options behind **options
            show_root_heading: true
            show_bases: false
            show_source: false

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
