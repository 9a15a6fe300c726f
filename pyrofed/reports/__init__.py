"""Pages for people to read: what a study found, and what a site sent."""
