"""What both sides of a study share: its terms, sealed messages and their transport."""
