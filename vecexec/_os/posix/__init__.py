"""The system calls for Linux and macOS. Features that only Linux has are used where they exist."""
