"""Fixes to other people's code, one file per defect. Importing one changes nothing: call its `apply`."""
