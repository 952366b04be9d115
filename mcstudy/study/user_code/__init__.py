"""Loading of users' Python files, and detection of changes to them and to the data files that they read."""
