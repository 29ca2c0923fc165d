"""PyTorch differentiation rules for results that a kernel has computed."""

from typing import Any

import torch
from torch import Tensor

from xpca._backends import devices, dispatch, transfer
from xpca._backends.contract import PartialSums, ShiftScale
from xpca._backends.frameworks import derivatives
from xpca._lib import torch_internals
from xpca._lib.tracing import is_tracked


class _Eigenpairs(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, values: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        return values.clone(), vectors.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*output)
        ctx.save_for_forward(*output)

    @staticmethod
    def backward(
        ctx: Any, values_gradient: Tensor, vectors_gradient: Tensor
    ) -> tuple[Tensor, None, None]:
        values, vectors = ctx.saved_tensors
        with devices.device_context(values):  # disables TF32
            gradient = derivatives.compute_eigh_vjp(
                values, vectors, values_gradient, vectors_gradient
            )
        return gradient, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
        _check_forward_mode_not_nested()
        values, vectors = ctx.saved_tensors
        return derivatives.compute_eigh_jvp(values, vectors, tangent)


class _Sums(torch.autograd.Function):
    """Saves no centered copy of `x` for the backward pass. The shift and unit are constants."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor,
        shift: Tensor,
        unit: Tensor | None,
        total: Tensor,
        products: Tensor,
        minimum: Tensor,
        maximum: Tensor,
    ) -> tuple[Tensor, ...]:
        return total.clone(), products.clone(), minimum.clone(), maximum.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
        x, shift, unit, _, _, minimum, maximum = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, shift, unit, minimum, maximum)
        ctx.save_for_forward(x, shift, unit, minimum, maximum)

    @staticmethod
    def backward(
        ctx: Any,
        sum_gradient: Tensor | None,
        products_gradient: Tensor | None,
        minimum_gradient: Tensor | None,
        maximum_gradient: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        x, shift, unit, minimum, maximum = ctx.saved_tensors
        shift_scale = ShiftScale(shift, unit)
        inverse_unit = shift_scale.inverse_unit
        # The gradient is one affine projection of the rows, from m columns to m.
        if sum_gradient is None:
            bias = torch.zeros_like(shift)
        else:
            bias = (sum_gradient * inverse_unit).to(shift.dtype)
        if products_gradient is None:
            gradient = bias[..., None, :].expand(x.shape)
        else:
            weights = (products_gradient + products_gradient.mT) * inverse_unit[..., None, :]
            gradient = _project(x, shift_scale, weights.to(shift.dtype), bias)
        for extreme, extreme_gradient in (minimum, minimum_gradient), (maximum, maximum_gradient):
            if extreme_gradient is not None:
                extreme_weights = derivatives.compute_extreme_weights(extreme, x)
                gradient = gradient + extreme_weights * extreme_gradient[..., None, :]
        return gradient.to(x.dtype), None, None, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Tensor | None) -> tuple[Tensor, ...]:
        _check_forward_mode_not_nested()
        x, shift, unit, minimum, maximum = ctx.saved_tensors
        sums = PartialSums(
            ShiftScale(shift, unit), sum=None, cross_products=None, minimum=minimum, maximum=maximum
        )
        result = derivatives.compute_sums_jvp(x, sums, tangent)
        return result.sum, result.cross_products, result.minimum, result.maximum


def _check_forward_mode_not_nested() -> None:
    """PyTorch hides a custom JVP from an outer forward pass, which would silently get zero."""
    if torch_internals.get_forward_mode_depth() > 1:
        raise NotImplementedError(
            "Nested forward-mode differentiation of xpca is not supported. Use reverse mode for "
            "one of the derivatives, as torch.func.hessian does."
        )


def _project(x: Tensor, shift_scale: ShiftScale, weights: Tensor, bias: Tensor) -> Tensor:
    with devices.device_context(x):
        needs_gradient = is_tracked(weights) or is_tracked(bias)
        data = x if needs_gradient else transfer.as_kernel_array(x, "auto")
        kernel = dispatch.select_kernel(dispatch.PROJECT, data, "auto", x.shape[-1])
        operands = [transfer.convert_record(value, data) for value in (shift_scale, weights, bias)]
        return transfer.convert_array(kernel.run(data, *operands).values, x)


track_eigenpairs = _Eigenpairs.apply


def as_sums_of(x: Tensor, sums: PartialSums) -> PartialSums:
    """Make the `sums` of `x` differentiable in `x`, with a constant `shift_scale`."""
    shift, unit = sums.shift_scale.shift, sums.shift_scale.unit
    total, products, minimum, maximum = _Sums.apply(
        x, shift, unit, sums.sum, sums.cross_products, sums.minimum, sums.maximum
    )
    return sums._replace(sum=total, cross_products=products, minimum=minimum, maximum=maximum)
