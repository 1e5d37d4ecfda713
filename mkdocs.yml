site_name: cupyattn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
hooks: [docs/root_pages.py]
watch: [README.md, CONTRIBUTING.md]
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Overview: index.md
  - guide.md
  - torch.md
  - transformers.md
  - models.md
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
