"""A ServerApp and a ClientApp that carry a study's sealed messages through Flower."""

from pyrofed.support.extras import import_extra

import_extra("flwr", "flower")
