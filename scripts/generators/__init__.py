"""Each module here has a function `files()`, which maps each generated file's path to its text."""
