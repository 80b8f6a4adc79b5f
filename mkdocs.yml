site_name: pymc_probnum
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
nav:
  - index.md
  - Fitting:
      - choosing-an-error-model.md
      - sampling.md
      - modes.md
      - checking.md
  - ODEs:
      - odes.md
      - choosing-a-method.md
      - event-tables.md
      - steady-states.md
      - petab.md
      - large-systems.md
      - from-pymc-ode.md
  - PDEs:
      - fem.md
      - fem-studies.md
      - pdes.md
      - fields.md
  - Your own solver:
      - simulator.md
      - black-boxes.md
  - Solver noise:
      - randomised.md
      - sdes.md
  - estimators.md
  - case-studies.md
  - Mathematics:
      - mathematics/odes.md
      - mathematics/randomised.md
      - mathematics/fem.md
      - mathematics/pdes.md
      - mathematics/quadrature.md
  - Benchmarks:
      - benchmarks/odes.md
      - benchmarks/large-systems.md
      - benchmarks/event-tables.md
      - benchmarks/interfaces.md
      - benchmarks/petab-accuracy.md
      - benchmarks/calibration.md
      - benchmarks/fem.md
      - benchmarks/sampling.md
      - benchmarks/modes.md
      - benchmarks/mesh-noise.md
      - benchmarks/check-solver.md
      - benchmarks/exactness.md
      - benchmarks/black-boxes.md
      - benchmarks/estimators.md
      - benchmarks/hand-written.md
  - Reference:
      - api.md
      - limits.md
      - systems.md
      - architecture.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.arithmatex: { generic: true }
extra_javascript:
  - https://cdnjs.cloudflare.com/ajax/libs/mathjax/3.2.2/es5/tex-mml-chtml.min.js
