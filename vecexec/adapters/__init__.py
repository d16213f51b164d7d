"""Other projects' interfaces. Those that need an extra import it only when used."""
