"""A change of variables that takes the funnels out of a hierarchy, however the model is written.

Given the other sites, a site is θ = loc + scale e, where e has about a standard normal prior. The
data see offset + gain e, and pull on that like a Gaussian. So e has about a Gaussian posterior,
and the sampler moves its standardised value u instead. That is the non-centred form where the data
are weak, and the centred form where they are strong, for each value and at each point by itself.

Any such map leaves the density exact. A poor one only slows the sampler.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyrofed.gaussians.noise import normals
from pyrofed.methods.correction.chart import Chart
from pyrofed.methods.correction.conditionals import MAX_JOINT, Apart, Frame, Joint, Pull, Rotated
from pyrofed.methods.correction.model_graph import Point
from pyrofed.methods.correction.multipliers import Warp
from pyrofed.methods.correction.structure import structure_of
from pyrofed.model.priors.prior import Prior
from pyrofed.model.priors.scales import location_and_scale
from pyrofed.support.internals import UncheckedLinearAlgebra

#: (site, its frame, its part of the vector that was given) → its values along the frame's axes.
Place = Callable[[str, Frame, Tensor], Tensor]


class Transport:
    def __init__(self, prior: Prior, chart: Chart, warp: Warp | None) -> None:
        self.prior = prior
        self.chart = chart
        self.warp = warp
        structure = structure_of(prior)
        self._penalties = structure.penalties
        scaled = [name for name in structure.with_scale if chart.is_scaled(name)]
        self._mixed = {name for name in scaled if self._is_mixed(name)}
        too_large = {name for name in self._mixed if chart.point[name].numel() > MAX_JOINT}
        moved = {*scaled, *structure.centred} - too_large | self._penalties.keys()
        self._kinds: dict[str, type[Frame]] = dict.fromkeys(moved, Apart)
        for name, frame in self._frames(self._nearby[None]).items():
            self._kinds[name] = _kind_for(frame)

    @property
    def _nearby(self) -> Tensor:
        """A point at which nothing is equal by chance."""
        return self.chart.reference + 0.1 * normals(self.chart.reference.shape, seed=0)

    def forward(self, u: Tensor, pulls: dict[str, Pull]) -> tuple[Tensor, Tensor]:
        """For (draws, dim): θ, and the log density of u under the prior."""

        def one(u: Tensor) -> tuple[Tensor, Tensor]:
            log_dets = []

            def place(name: str, frame: Frame, own: Tensor) -> Tensor:
                values, log_det = frame.forward(own, pulls[name])
                log_dets.append(log_det)
                return values

            theta, log_prior = self._run(u, place)
            return theta, sum(log_dets, log_prior)

        # A chain that strays to where a matrix is singular must not stop the others.
        with UncheckedLinearAlgebra():
            return self.prior.map_draws(one)(u)

    def refit(self, theta: Tensor, gradients: Tensor) -> tuple[dict[str, Pull], Tensor]:
        """The pulls that best explain the log posterior's gradients at these draws, and their u."""
        values = self._by_site(theta)
        slopes = self._by_site(gradients)
        pulls = {}
        for name, frame in self._frames(theta).items():
            own = self._on_axes(name, values[name])
            pulls[name] = frame.pull_from(own, self._on_axes(name, slopes[name]))
            values[name] = frame.inverse(own, pulls[name])
        return pulls, torch.cat(list(values.values()), -1)

    def _by_site(self, theta: Tensor) -> dict[str, Tensor]:
        layout = self.prior.shared
        return dict(zip(layout.shapes, theta.split(layout.sizes, -1), strict=True))

    def _on_axes(self, name: str, values: Tensor) -> Tensor:
        return values @ self._penalties[name].axes if name in self._penalties else values

    def _off_axes(self, name: str, values: Tensor) -> Tensor:
        return values @ self._penalties[name].axes.T if name in self._penalties else values

    def _frames(self, theta: Tensor) -> dict[str, Frame]:
        def one(theta: Tensor) -> tuple[dict[str, tuple[Tensor, ...]], Tensor]:
            frames = {}

            def keep(name: str, frame: Frame, own: Tensor) -> Tensor:
                frames[name] = frame.tensors
                return self._on_axes(name, own)

            return frames, self._run(theta, keep)[1]

        with torch.no_grad(), UncheckedLinearAlgebra():
            frames, _ = self.prior.map_draws(one)(theta)
        return {name: self._kinds[name](*tensors) for name, tensors in frames.items()}

    def _run(self, vector: Tensor, place: Place) -> tuple[Tensor, Tensor]:
        """θ and its log prior."""
        given = self.prior.shared.unpack(vector)
        # A frame may depend only on what is known by then, or the map could not be inverted.
        known = {n: self.chart.point[n] if n in self._kinds else v for n, v in given.items()}

        def choose(name: str, fn: Any, transform: Any) -> Tensor:
            if name in self._kinds:
                values = place(name, self._frame(name, fn, transform, known), given[name].flatten())
                known[name] = self._off_axes(name, values).view(given[name].shape)
            return known[name]

        log_prior = self.prior.log_density_choosing(vector, choose)
        return self.prior.shared.pack(known), log_prior

    def _frame(self, name: str, fn: Any, transform: Any, known: Point) -> Frame:
        kind = self._kinds[name]
        if name in self._penalties:
            loc, scale = self._penalties[name].location_and_scale(known)
            return kind(loc, scale, loc, scale)
        of_prior = location_and_scale(fn, transform)
        assert of_prior is not None
        loc, scale = of_prior
        if not self.chart.is_scaled(name):
            return kind(loc, scale, loc, scale)

        def seen(values: Tensor) -> Tensor:
            return self.chart.seen(name, {**known, name: values.view(known[name].shape)}, self.warp)

        offset = seen(loc)
        if name not in self._mixed and scale.dim() == 1:
            return kind(loc, scale, offset, seen(loc + scale) - offset)
        scale = scale if scale.dim() == 2 else torch.diag_embed(scale)
        return kind(loc, scale, offset, (torch.vmap(seen)(loc + scale.T) - offset).T)

    def _is_mixed(self, name: str) -> bool:
        """Whether, away from the reference, what the data see of one value depends on others."""
        chart = self.chart
        point = chart.layout.unpack(self._nearby)
        values = point[name]
        at_zero, at_one, at_values = (
            chart.seen(name, {**point, name: v}, self.warp)
            for v in (torch.zeros_like(values), torch.ones_like(values), values)
        )
        expected = at_zero + (at_one - at_zero) * values.flatten()
        return not torch.allclose(at_values, expected, rtol=1e-6, atol=1e-6)


def _kind_for(frame: Frame) -> type[Frame]:
    if frame.scale.dim() > frame.loc.dim():
        return Joint
    is_common = frame.gain.allclose(frame.gain[:, :1], rtol=1e-6, atol=0)
    return Rotated if is_common and frame.gain.numel() > 1 else Apart
