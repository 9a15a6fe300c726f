"""What every other folder may use: limits, logging, and our contact with other packages."""
