"""The gradient of an objective that draws random numbers, such as an ELBO or a dropout loss."""

import torch
from torch import Tensor

from pyrouq.density.density import Density
from pyrouq.density.gradient import GradientKernel, _shares, _value_and_grad
from pyrouq.density.kernel import Compile, compile_kernel, report_speed


def compile_noisy(
    density: Density, z: Tensor, calls: int, batch_size: int | None, compile: Compile
) -> GradientKernel:
    """Checked against Pyro near `z`, on the same noise. A minibatch is one block, with one draw."""
    model = density.model
    separable = model.independent_rows and model.batch.n_rows > 0
    rows = min(batch_size or 2**62, model.batch.n_rows) if separable else model.batch.n_rows
    block = rows if separable else 0
    fn, data = _value_and_grad(density, block)
    nearby = z + 0.02 * torch.cos(torch.arange(len(z)).to(z))
    args, more = ([point, _shares(1, True), *data] for point in (z, nearby))
    kernel = compile_kernel(fn, args, calls=calls, compile=compile, also_at=[more])
    report_speed(kernel, density.compile)
    density.kernels[type(density).__name__, rows] = kernel
    return GradientKernel(density, kernel, block, rows, calls)
