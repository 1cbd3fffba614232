# It runs the forge-rl on your PATH, which is the version that will run the recipes.
- id: forge-rl-lint
  name: lint forge_rl recipes
  entry: forge-rl lint
  language: system
  files: \.ya?ml$
  # An edit to one file can break those that include it, so whole folders are checked.
  pass_filenames: false
  args: [recipes]
