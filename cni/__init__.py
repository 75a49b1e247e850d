"""The CNI plugin. It uses only the standard library, and is installed as a zipapp."""
