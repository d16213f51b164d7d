"""Seeds, and streams of their own for code that draws from the process-wide generators."""
