"""Built-in designs and methods, with a package for each family. `registry` discovers every declaration here."""
