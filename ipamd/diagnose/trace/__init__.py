"""`ipamctl trace`: follows a connection through a node, and says whether it passes."""
