import sys

from .cli.main import main

if __name__ == "__main__":
    # On Windows a redirected stream has a legacy code page, which lacks most of a name's letters.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main())
