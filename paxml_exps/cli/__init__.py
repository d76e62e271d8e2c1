"""The command line. A module for each command: parse, call, print."""
