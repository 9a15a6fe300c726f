"""The likelihood of the shared sites, with local sites integrated out or drawn."""
