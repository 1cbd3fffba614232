"""Memory by estimate, from a model's config alone, and the sizes that follow from it."""
