"""A fit that a test takes through its exchanges one at a time. It needs `isolated`."""

from pyrofed.federation.in_process import InProcess
from pyrofed.federation.plan import Plan
from pyrofed.io.records import map_tensors
from pyrofed.methods.protocol import Party
from pyrofed.model.inputs.clients import bind_clients


class Stepper:
    def __init__(self, model, clients, method):
        plan = Plan.checked(method, None, None, 0, False)
        self.party = Party(bind_clients(model, clients, plan.constants), method)
        self.server = plan.server(model, InProcess(self.party).set_up(plan.set_up))
        self.progress = method.start(self.server)
        self.state = None

    def ask(self, request, state=None):
        """The clients' new state, and the sum of their replies."""
        state, replies = request.client_step(self.party, state)
        return state, map_tensors(lambda tensor: tensor.sum(0, keepdim=True), replies)

    def exchange(self):
        self.state, total = self.ask(self.progress.request, self.state)
        self.progress = self.server.method.server_step(self.server, self.progress, total)
        return self.progress

    def to_the_end(self):
        """Each `Progress` from the present one on."""
        path = [self.progress]
        while self.progress.request is not None:
            path.append(self.exchange())
        return path
