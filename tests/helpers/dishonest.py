"""A made-up coordinator, with which tests check what a site refuses."""

from dataclasses import replace

import torch

from pyrofed.federation.clients import Envelope
from pyrofed.methods.correction.requests import Draws
from pyrofed.study.protocol.masks import MaskedRequest
from pyrofed.study.protocol.payloads import pack, unpack
from pyrofed.study.protocol.sealing import Kind, Message


class Dishonest:
    """A coordinator that writes its own requests, once the sites have answered the set-up."""

    def __init__(self, trial, **options):
        self.sites = trial.sites(**options)
        self.serial = 1
        self.links = [trial.study.terms.digest] * 3
        self.keys = tuple(self.send(number, b"").key for number in range(3))

    def request(self, turn=2, body=None, census=None, **changes):
        envelope = Envelope(1, None, (), body or Draws(torch.zeros(20, 3).double(), 3))
        request = MaskedRequest(turn, self.keys, dict.fromkeys((1, 2, 3)), {}, (), envelope)
        return replace(request, census={0: census} if census else {}, **changes)

    def ask(self, number, request):
        return self.send(number, pack(request))

    def send(self, number, payload):
        """The answer, or the code of a failure."""
        self.serial += 1
        site = self.sites[number]
        seal = site.invitation.seal
        request = Message(Kind.ASK, self.serial, self.links[number], payload)
        reply = seal.decrypt(site.answer(seal.encrypt(request)), None)
        if reply.kind is Kind.FAILURE:
            return reply.payload.decode()
        self.links[number] = reply.digest
        return unpack(reply.payload)
