"""Split a study's work into tasks, run them on a backend, retry after crashes, and handle cancellation."""
