"""The `fusewright` command, as its script runs it."""

from fusewright.cli.main import main

main()
