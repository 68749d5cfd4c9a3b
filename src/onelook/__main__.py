"""`python -m onelook`, for where the `onelook` script is not on the PATH."""

from onelook.cli.app import main

if __name__ == "__main__":
    main()
