"""`ipamctl preflight`: whether routed-eni can replace what runs on a cluster. It only reads."""
