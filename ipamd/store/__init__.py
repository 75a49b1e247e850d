"""The state that survives a restart: the database, the checkpoint and the address history."""
