"""The links, routes, rules and sysctls that the host should have, and where it differs."""
