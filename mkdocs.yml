site_name: codecjar
theme: readthedocs
nav:
  - index.md
  - tutorial.md
  - recipes.md
  - codecs.md
  - guarantees.md
  - engine.md
  - workers.md
  - transport.md
  - containers.md
  - tools.md
  - archives.md
  - files.md
  - scaling.md
  - own-codec.md
  - migrating.md
  - limits.md
  - benchmarks.md
  - api.md
  - architecture.md
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_", "!^(check_spec|resolve_metadata|evolve_from_array_spec|validate|compute_encoded_size)$"]
            show_bases: false
            show_root_toc_entry: false
            show_source: false
