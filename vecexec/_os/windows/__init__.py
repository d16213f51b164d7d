"""The system calls for Windows. The modules of the same names in `posix/` explain the interface."""
