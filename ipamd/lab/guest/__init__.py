"""An emulated machine with Debian's kernel, for what this machine's kernel lacks."""
