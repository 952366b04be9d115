"""Parse arguments and print text. Commands import their dependencies lazily, so that `--help` is fast."""
