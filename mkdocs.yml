site_name: latentcert
site_description: Auditable certificates that a learned representation can be used, not merely decoded.
# The site opens from a folder, with no server, and fetches nothing.
use_directory_urls: false
theme:
  font: false
  icon: { logo: lucide/badge-check }
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
extra_css: [site.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - def_list
  - attr_list
  - tables
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            separate_signature: true
            members_order: source
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }
            filters: ["!^_", "!^model_config$"]

nav:
  - Start here: index.md
  - Guide:
      - The certificates: guide/certificates.md
      - Designing a study: guide/designing.md
      - Reading a certificate: guide/reading.md
      - Publishing and citing: guide/publishing.md
      - Glossary: glossary.md
  - Tutorials:
      - A world model: tutorials/world-models.md
      - Will it plan?: tutorials/planning.md
      - Which model is best?: tutorials/several-models.md
      - A language model: tutorials/language-models.md
      - Two sensors: tutorials/sensors.md
      - Actions in a new order: tutorials/execution.md
  - Reference:
      - Python: reference/api.md
      - Commands: reference/commands.md
      - Study files: reference/inputs.md
      - Episodes and models: reference/episodes.md
      - Stored data sets: reference/data-sets.md
      - Planning: reference/planning.md
      - Wrappers: reference/wrappers.md
      - Language models: reference/language-models.md
      - Sensors: reference/sensors.md
      - File formats: reference/file-formats.md
      - Diagnostics: reference/diagnostics.md
      - Audit and calibration: reference/audit.md
  - Results:
      - How often verdicts are right: results/verdicts.md
      - World models: results/world-models.md
      - Rollout on MuJoCo: results/simulators.md
      - Language models: results/language-models.md
      - Sensors: results/sensors.md
      - Beside the papers: results/papers.md
      - Performance: results/performance.md
  - Specification:
      - Shared rules: spec/methods.md
      - Closure: spec/closure.md
      - Checks on the state: spec/state.md
      - Actions with arguments: spec/combinations.md
      - Subspaces: spec/subspaces.md
      - Untrained networks: spec/untrained.md
      - Rollout: spec/rollout.md
      - Planning: spec/planning.md
      - Several models: spec/several-models.md
      - Substitution: spec/substitution.md
      - Execution: spec/execution.md
      - Learned worlds and the carrier: spec/learned-worlds.md
      - The run folder: spec/run-folder.md
  - Architecture: architecture.md
