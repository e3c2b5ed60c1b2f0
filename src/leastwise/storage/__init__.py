"""Model files: versioned JSON that holds aggregates and nothing executable. docs/model-file.md describes it."""
