"""Full, diagonal and isotropic Gaussians. Every operation is batched over leading axes.

With mean m and precision S the natural parameter is (S m, S), paired with the statistic
T(θ) = (θ, −½ θθᵀ). R is a root of the covariance, R Rᵀ = S⁻¹. A *whitened* quantity is one in the
coordinates ε of θ = m + R ε, in which the Gaussian is a standard normal.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from pyrofed.gaussians.triangular import sandwich
from pyrofed.io.records import map_tensors, record

#: Above this dimension, a triangular solve is faster than a product with the root.
MAX_ROOT_DIM = 256


@record("Natural")
class Natural:
    """The quadratic θ ↦ shiftᵀθ − ½ θᵀ precision θ. Its precision may be indefinite."""

    shift: Tensor
    precision: Tensor

    def __add__(self, other: Natural) -> Natural:
        return map_tensors(torch.add, self, other)

    def __sub__(self, other: Natural) -> Natural:
        return map_tensors(torch.sub, self, other)

    def __mul__(self, factor: float) -> Natural:
        return Natural(self.shift * factor, self.precision * factor)


@record("Gaussian")
class Gaussian(ABC):
    """A member of one of the three families. A precision that is not positive gives NaN."""

    loc: Tensor
    precision: Tensor

    family: ClassVar[str]

    @classmethod
    @abstractmethod
    def independent(cls, loc: Tensor, scale: Tensor) -> Self:
        """The member nearest to independent coordinates with these standard deviations."""

    @classmethod
    def from_natural(cls, natural: Natural) -> Self:
        centred = cls(torch.zeros_like(natural.shift), natural.precision)
        return centred.moved_to(centred.colour(centred.whiten_gradient(natural.shift)))

    @staticmethod
    @abstractmethod
    def times(precision: Tensor, vector: Tensor) -> Tensor:
        """The product of one of this family's matrices and a vector."""

    @abstractmethod
    def offsets(self, noise: Tensor) -> Tensor:
        """R ε for each row of ``noise``, as (..., draws, dim)."""

    @abstractmethod
    def colour(self, whitened: Tensor) -> Tensor:
        """R ε: a whitened step in the original coordinates."""

    @abstractmethod
    def whiten_gradient(self, gradient: Tensor) -> Tensor:
        """Rᵀ g."""

    @abstractmethod
    def whiten(self, curvature: Tensor) -> Tensor:
        """Rᵀ V R."""

    @abstractmethod
    def unwhiten(self, whitened: Tensor) -> Tensor:
        """The inverse of `whiten`."""

    @abstractmethod
    def products(self, gradients: Tensor, noise: Tensor, total: Tensor | None = None) -> Tensor:
        """Σ g εᵀ over the rows, or the entries of it that are needed. It is added to ``total``."""

    @abstractmethod
    def curvature_from(self, products: Tensor) -> Tensor:
        """E[∇²f] from the mean of `products`, by Stein's identity."""

    @abstractmethod
    def spectrum(self, whitened: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """A whitened matrix's eigenvalues, and a function that rebuilds it from new ones."""

    @abstractmethod
    def entries(self, whitened: Tensor) -> Tensor:
        """A whitened matrix as a vector whose length is the matrix's Frobenius norm."""

    @abstractmethod
    def trace(self, whitened: Tensor) -> Tensor:
        """Of a whitened matrix."""

    @abstractmethod
    def moments(self) -> Natural:
        """E[T(θ)], laid out as a natural parameter."""

    @property
    @abstractmethod
    def half_log_det(self) -> Tensor:
        """½ log det S."""

    @property
    @abstractmethod
    def scale(self) -> Tensor:
        """The marginal standard deviations."""

    @property
    def dim(self) -> int:
        return self.loc.shape[-1]

    @property
    def natural(self) -> Natural:
        return self.tangent(torch.zeros_like(self.loc), self.precision)

    @property
    def entropy(self) -> Tensor:
        return 0.5 * self.dim * math.log(2 * math.pi * math.e) - self.half_log_det

    @property
    def valid(self) -> Tensor:
        return self.loc.isfinite().all(-1) & self.half_log_det.isfinite()

    def draws(self, noise: Tensor) -> Tensor:
        """m + R ε for each row of ``noise``, as (..., draws, dim)."""
        return self.loc[..., None, :] + self.offsets(noise)

    def curvature(self, gradients: Tensor, noise: Tensor) -> Tensor:
        """E[∇²f] from the gradients of f at ``draws(noise)``."""
        return self.curvature_from(self.products(gradients, noise) / len(noise))

    def moved_to(self, loc: Tensor) -> Self:
        return type(self)(loc, self.precision)

    def tangent(self, gradient: Tensor, curvature: Tensor) -> Natural:
        """Minus the quadratic that has this gradient and curvature at the mean."""
        return Natural(self.times(curvature, self.loc) - gradient, curvature)

    def distance_to(self, other: Gaussian) -> Tensor:
        """In this Gaussian's standard deviations: the length of the step in the Fisher metric."""
        of_mean = self.whiten_gradient(self.times(self.precision, other.loc - self.loc))
        of_precision = self.entries(self.whiten(other.precision - self.precision))
        return (of_mean.square().sum(-1) + of_precision.norm(dim=-1).square() / 2).sqrt()

    def expect(self, natural: Natural) -> Tensor:
        """E⟨natural, T(θ)⟩."""
        slope = natural.shift - 0.5 * self.times(natural.precision, self.loc)
        return (slope * self.loc).sum(-1) - 0.5 * self.trace(self.whiten(natural.precision))

    def log_prob_of_noise(self, noise: Tensor) -> Tensor:
        """The log density at ``draws(noise)``."""
        return 0.5 * (self.dim - noise.square().sum(-1)) - self.entropy[..., None]


@record("FullGaussian")
class FullGaussian(Gaussian):
    """``precision`` is (..., dim, dim). With S = L Lᵀ, the root R = L⁻ᵀ is upper triangular."""

    family: ClassVar[str] = "full"

    @cached_property
    def cholesky(self) -> Tensor:
        factor, failed = torch.linalg.cholesky_ex(self.precision)
        return (
            factor.masked_fill(failed[..., None, None] != 0, math.nan) if failed.any() else factor
        )

    @cached_property
    def root(self) -> Tensor:
        return self._new_root()

    def _new_root(self) -> Tensor:
        identity = torch.eye(self.dim, dtype=self.loc.dtype, device=self.loc.device)
        return torch.linalg.solve_triangular(self.cholesky.mT, identity, upper=True)

    @classmethod
    def independent(cls, loc: Tensor, scale: Tensor) -> Self:
        return cls(loc, torch.diag_embed(scale**-2))

    @staticmethod
    def times(precision: Tensor, vector: Tensor) -> Tensor:
        return (precision @ vector[..., None])[..., 0]

    def _root_times(self, matrix: Tensor, transposed: bool = False) -> Tensor:
        """R X, or Rᵀ X."""
        if self.dim <= MAX_ROOT_DIM:
            return (self.root.mT if transposed else self.root) @ matrix
        factor = self.cholesky if transposed else self.cholesky.mT
        return torch.linalg.solve_triangular(factor, matrix, upper=not transposed)

    def offsets(self, noise: Tensor) -> Tensor:
        return self._root_times(noise.mT).mT.contiguous()

    def colour(self, whitened: Tensor) -> Tensor:
        return self._root_times(whitened[..., None])[..., 0]

    def whiten_gradient(self, gradient: Tensor) -> Tensor:
        return self._root_times(gradient[..., None], transposed=True)[..., 0]

    def whiten_gradients(self, gradients: Tensor) -> Tensor:
        """Rᵀ g for each row g of (..., rows, dim)."""
        return self._root_times(gradients.mT, transposed=True).mT

    def moved_to(self, loc: Tensor) -> Self:
        moved = super().moved_to(loc)
        vars(moved)["cholesky"] = self.cholesky
        return moved

    def whiten(self, curvature: Tensor) -> Tensor:
        return self._root_times(self._root_times(curvature, transposed=True).mT, transposed=True).mT

    def unwhiten(self, whitened: Tensor) -> Tensor:
        return sandwich(self.cholesky, whitened)

    def products(self, gradients: Tensor, noise: Tensor, total: Tensor | None = None) -> Tensor:
        if total is None:
            return gradients.mT @ noise
        return total.baddbmm_(gradients.mT, noise.expand(len(total), -1, -1))

    def curvature_from(self, products: Tensor) -> Tensor:
        # Mirroring R's own triangle gives the exact gradient of the fixed-draw objective,
        # which line searches rely on. Averaging with the transpose would not.
        product = self._root_times(products, transposed=True)
        return self.unwhiten(product.triu_().add_(product.triu(1).mT))

    def spectrum(self, whitened: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        # The decomposition raises on an overflow. The search rejects such a step by its value.
        values, vectors = torch.linalg.eigh(whitened.nan_to_num(0.0, 0.0, 0.0).clamp(-1e150, 1e150))
        return values, lambda new: (vectors * new[..., None, :]) @ vectors.mT

    def entries(self, whitened: Tensor) -> Tensor:
        return whitened.flatten(-2)

    def trace(self, whitened: Tensor) -> Tensor:
        return whitened.diagonal(dim1=-2, dim2=-1).sum(-1)

    def moments(self) -> Natural:
        second = self.root @ self.root.mT + self.loc[..., None] * self.loc[..., None, :]
        return Natural(self.loc, -0.5 * second)

    @property
    def half_log_det(self) -> Tensor:
        return self.cholesky.diagonal(dim1=-2, dim2=-1).log().sum(-1)

    @cached_property
    def scale(self) -> Tensor:
        # Nothing else needs a large root, so that is not kept.
        return (self.root if self.dim <= MAX_ROOT_DIM else self._new_root()).norm(dim=-1)


@record("DiagonalGaussian")
class DiagonalGaussian(Gaussian):
    """``precision`` is (..., dim)."""

    family: ClassVar[str] = "diagonal"

    @staticmethod
    def pool(diagonal: Tensor) -> Tensor:
        """The nearest precision of this family's form to a diagonal matrix."""
        return diagonal

    @classmethod
    def independent(cls, loc: Tensor, scale: Tensor) -> Self:
        return cls(loc, cls.pool(scale**-2))

    @staticmethod
    def times(precision: Tensor, vector: Tensor) -> Tensor:
        return precision * vector

    def offsets(self, noise: Tensor) -> Tensor:
        return noise * self.scale[..., None, :]

    def colour(self, whitened: Tensor) -> Tensor:
        return self.scale * whitened

    def whiten_gradient(self, gradient: Tensor) -> Tensor:
        return self.scale * gradient

    def whiten(self, curvature: Tensor) -> Tensor:
        return curvature / self.precision

    def unwhiten(self, whitened: Tensor) -> Tensor:
        return whitened * self.precision

    def products(self, gradients: Tensor, noise: Tensor, total: Tensor | None = None) -> Tensor:
        own = (gradients * noise).sum(-2)
        return own if total is None else total.add_(own)

    def curvature_from(self, products: Tensor) -> Tensor:
        return self.pool(products / self.scale)

    def spectrum(self, whitened: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        return whitened, lambda new: new

    def entries(self, whitened: Tensor) -> Tensor:
        return whitened.expand(*whitened.shape[:-1], self.dim)

    def trace(self, whitened: Tensor) -> Tensor:
        return self.entries(whitened).sum(-1)

    def moments(self) -> Natural:
        # The isotropic statistic is −½‖θ‖², a sum over the coordinates that share a precision.
        sharing = self.dim // self.precision.shape[-1]
        return Natural(self.loc, -0.5 * sharing * self.pool(self.scale**2 + self.loc**2))

    @property
    def half_log_det(self) -> Tensor:
        return 0.5 * self.trace(self.precision.log())

    @property
    def scale(self) -> Tensor:
        return self.entries(self.precision.rsqrt())


@record("IsotropicGaussian")
class IsotropicGaussian(DiagonalGaussian):
    """``precision`` is (..., 1)."""

    family: ClassVar[str] = "isotropic"

    @staticmethod
    def pool(diagonal: Tensor) -> Tensor:
        return diagonal.mean(-1, keepdim=True)


FAMILIES: dict[str, type[Gaussian]] = {
    family.family: family for family in (FullGaussian, DiagonalGaussian, IsotropicGaussian)
}
