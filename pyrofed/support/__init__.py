"""What every other folder may use: limits, logging, and other packages."""
