"""Where the package's source files and compiled kernels are on disk."""

from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parent
# The subdirectory of the user's cache directory that holds compiled kernels.
KERNEL_CACHE_NAME = "mcstudy"


def find_module_source(module: str) -> Path | None:
    """Return the source file of the package's `module`, such as "mcstudy.errors", or None if it has none."""
    base = PACKAGE_DIRECTORY.joinpath(*module.split(".")[1:])
    return next((path for path in (base.with_suffix(".py"), base / "__init__.py") if path.is_file()), None)
