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
  - Tutorial: tutorial.md
  - Guides:
      - Clustering patients: guides/patients.md
      - Ranking a screen: guides/screen.md
      - Mapping where warmth moved: guides/sea.md
      - Clustering cells: guides/cells.md
      - Classifying and searching documents: guides/documents.md
      - Classifying images: guides/digits.md
      - Reading your files: guides/files.md
      - Comparing clouds of points: guides/clouds.md
      - Choosing a cost, a value and lam: guides/choosing.md
      - Estimating a job: guides/estimating.md
      - Finding neighbours: guides/neighbors.md
      - Querying an index: guides/queries.md
      - Solving a list of pairs: guides/pairs.md
      - Reading, exporting and plotting: guides/outputs.md
      - Resuming, repairing and extending: guides/stores.md
      - Using a GPU: guides/gpu.md
      - Running on a cluster: guides/clusters.md
  - Reference:
      - Terms: reference/terms.md
      - "API: computing distances": reference/computing.md
      - "API: an index": reference/querying.md
      - "API: inputs and costs": reference/inputs.md
      - "API: results": reference/results.md
      - "API: jobs and stores": reference/jobs.md
      - "API: scikit-learn": reference/estimators.md
      - "API: errors": reference/errors.md
      - Commands: reference/commands.md
      - Values and costs: reference/values.md
      - Rules for input files: reference/files.md
      - Rules for clouds: reference/clouds.md
      - Store format: reference/store.md
      - The promise, and flags: reference/promise.md
      - Faults: reference/faults.md
      - Limits: reference/limits.md
  - Internals:
      - Architecture: internals/architecture.md
      - Solvers: internals/solvers.md
      - Solvers on a GPU: internals/gpu.md
      - How a search works: internals/search.md
      - Measurements: performance.md
      - The paper, reproduced: paper.md
      - Contributing: internals/contributing.md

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
