"""Where a study's plan needs more of a site than its part of a masked total over all the sites."""

from __future__ import annotations

from pyrofed.methods.fedcef.compressors import Compressor, NoCompression
from pyrofed.methods.fedcef.messages import RoundRequest
from pyrofed.methods.fedcef.settings import Proximal
from pyrofed.methods.ivon_admm.compressed.messages import CompressedRound
from pyrofed.methods.ivon_admm.ivon_admm import IVONADMM
from pyrofed.methods.minibatch.method import LocalTraining
from pyrofed.methods.protocol import Request
from pyrofed.methods.stages import Method
from pyrofed.study.protocol.invitation import Terms
from pyrofed.study.protocol.rules import Exposure, Unmasked


def exposure_of(terms: Terms, method: Method) -> Exposure:
    share = method.participation if isinstance(method, LocalTraining) else 1.0
    unmasked = _unmasked(terms, method)
    if not terms.sites:
        return Exposure(None, share < 1, unmasked)
    fewest = max(1, round(share * len(terms.sites)))
    return Exposure(fewest, fewest < len(terms.sites), unmasked)


def has_census(terms: Terms, method: Method) -> bool:
    """Other sites' rows hide a patient only if every reply is masked among all the sites."""
    exposure = exposure_of(terms, method)
    return bool(terms.sites) and exposure.unmasked is None and not exposure.subsets


def is_masked(terms: Terms, method: Method, request: Request) -> bool:
    """A mask would make a compressed message longer than an uncompressed one."""
    unmasked = _unmasked(terms, method)
    is_compressed = isinstance(request, RoundRequest | CompressedRound)
    return unmasked is None or (unmasked == "compressed" and not is_compressed)


def _unmasked(terms: Terms, method: Method) -> Unmasked | None:
    if not terms.masked:
        return "all"
    if isinstance(method, Proximal) and _compresses(method.uplink_compressor):
        return "compressed"
    if isinstance(method, IVONADMM) and _compresses(method.compressor):
        return "compressed"
    return None


def _compresses(compressor: Compressor | None) -> bool:
    return compressor is not None and type(compressor) is not NoCompression
