"""The places that can hold an exchange folder. They know files, and nothing of messages."""
