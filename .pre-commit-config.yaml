repos:
  - repo: local
    hooks:
      - id: forge-rl-lint
        name: lint forge_rl recipes
        entry: .venv/bin/forge-rl lint configs recipes
        language: system
        files: \.ya?ml$
        pass_filenames: false
