"""Each method as immutable settings, a client step and a server step."""
