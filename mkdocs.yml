site_name: dsink
site_description: Sinkhorn distances between every pair in a large collection of histograms
use_directory_urls: false # The built pages then open from the disk, with no server.

theme:
  name: readthedocs
  highlightjs: false # It would be fetched from a CDN. Pygments colours the code at build time instead.
  navigation_depth: 2
extra_css: [site.css]

nav:
  - Overview: index.md
  - Usage: usage.md
  - Guides:
      - Cells: guides/cells.md
      - Patients: guides/patients.md
      - Documents: guides/documents.md
      - Digits: guides/digits.md
  - Topics:
      - Input files: files.md
      - Samples with their own points: clouds.md
      - Values and costs: values.md
      - Estimating a job: estimate.md
      - Neighbours: neighbors.md
      - An index, and lists of pairs: queries.md
      - Exports and plots: outputs.md
      - GPUs: gpu.md
      - Clusters: clusters.md
      - Reliability: reliability.md
      - Performance: performance.md
      - The paper, reproduced: paper.md
  - API reference:
      - Computing distances: reference/computing.md
      - An index: reference/querying.md
      - Inputs and costs: reference/inputs.md
      - Results: reference/results.md
      - Jobs and stores: reference/jobs.md
      - scikit-learn: reference/estimators.md
      - Errors: reference/errors.md
  - Internals:
      - Store format: store.md
      - Architecture: architecture.md
      - Contributing: contributing.md

# `make docs` is strict, so each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/repository_links.py]
exclude_docs: |
  *.py
  __pycache__/
  /templates/

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      custom_templates: docs/templates
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            filters: ["!^_", "^__getitem__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            line_length: 80
