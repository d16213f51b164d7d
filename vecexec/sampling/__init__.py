"""One collection loop, and the samplers that plan episodes for it."""
