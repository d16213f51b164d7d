"""Linux and macOS. What Linux alone has is used where it is found."""
