"""Carrying on with a checkpoint or a study that release 0.1.0 left amid its starts for a mixture.

That state is dropped as it is read, and the search begins again.
"""

from pyrofed.io.records import retire
from pyrofed.methods.fedcef.migration import Handover

#: What the server's memory is then read as.
SUPERSEDED = "a search of release 0.1.0"

retire("Lap", stand_in=Handover())
retire("Locating", "Racing", "Tie", stand_in=SUPERSEDED)
