"""The release's number, in a module that any other can import without the API."""

VERSION = "0.4.0"
