"""The commands. Each parses, calls the library and prints."""
