import sys

from tilefill.cli import main

if __name__ == "__main__":
    sys.exit(main())
