name: Lint forge_rl recipes
description: Checks recipes, and marks each problem at its line. It installs no torch.
inputs:
  paths:
    description: Recipe files or folders, one a line.
    default: recipes
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with: {python-version: "3.12", update-environment: false}
    - shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        RECIPE_PATHS: ${{ inputs.paths }}
      run: |
        venv="$RUNNER_TEMP/forge-rl-lint"
        "$PYTHON" -m venv "$venv"
        "$venv/bin/pip" install --quiet -r "$GITHUB_ACTION_PATH/requirements/lint.txt"
        "$venv/bin/pip" install --quiet --no-deps "$GITHUB_ACTION_PATH"
        mapfile -t paths < <(grep . <<<"$RECIPE_PATHS")
        "$venv/bin/forge-rl" lint --format github -- "${paths[@]}"
