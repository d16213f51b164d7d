"""Reading the user's code for the names in it, and following those to what they stand for."""
