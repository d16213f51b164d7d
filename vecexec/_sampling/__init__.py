"""One collection loop, and what plans episodes for it and takes its steps."""
