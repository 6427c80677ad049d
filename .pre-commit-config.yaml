# The linters of .ci/run, from .venv: see docs/contributing.md.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types_or: [python, pyi, markdown]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: \.pyi?$
        pass_filenames: false
      - id: lint-imports
        name: import-linter
        entry: .venv/bin/lint-imports --no-cache
        language: system
        files: ^(jaxquant/|pyproject\.toml$)
        pass_filenames: false
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: \.(h|cc|cu|cuh)$
