"""One module for each command, with a `main` that takes the arguments after its name; and `short_help`."""
