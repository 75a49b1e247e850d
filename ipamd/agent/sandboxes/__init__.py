"""ADD, DEL, CHECK and GC, and finding the running pods at start."""
