"""A fuzzer for our own parsers. CI does not run it; what it finds becomes a test."""
