"""`python -m tfinputs`."""

from tfinputs.cli.main import main

if __name__ == "__main__":
    main()
