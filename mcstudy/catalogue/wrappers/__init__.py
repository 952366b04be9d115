"""Methods that wrap a method, and so apply to any design."""
