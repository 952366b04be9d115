"""Entry point of `python -m mcstudy`."""

from mcstudy.cli.main import main

if __name__ == "__main__":
    main()
