"""Kernels with planted faults. Like compiled ones, they work from addresses, and nothing checks their bounds."""

import ctypes

import numpy as np
import torch


def offsets(shape, strides):
    return sum(index * stride for index, stride in zip(np.indices(shape, dtype=np.int64), strides, strict=True))


def load(x, strides=None, address=None, index=np.int64):
    """The float32 values that a kernel finds, with these strides, from this address, and with offsets of this type."""
    places = offsets(x.shape, x.stride() if strides is None else strides).astype(index)
    start = x.data_ptr() if address is None else address
    values = [ctypes.c_float.from_address(start + 4 * place).value for place in places.ravel().tolist()]
    return torch.tensor(values).view(x.shape) * (-1 if x.is_neg() else 1)


def store(x, place, value):
    ctypes.c_float.from_address(x.data_ptr() + 4 * place).value = value


def dense(x):
    return torch.empty(x.shape, device="meta").stride()


def assume_dense(x):
    return load(x, dense(x))


def check_last_stride(x):
    return assume_dense(x if x.stride(-1) == 1 else x.contiguous())


def ignore_offset(x):
    return load(x, address=x.untyped_storage().data_ptr())


def use_32_bits(x):
    return load(x, index=np.int32)


def view_flat(x):
    return x.view(-1).view(x.shape)


def cache_by_shape():
    plans = {}
    return lambda x: load(x, plans.setdefault(x.shape, x.stride()))


def write_if_strided(x):
    values = load(x)
    if not x.is_contiguous():
        store(x, 0, 7.0)
    return values


def write_always(x):
    values = load(x)
    store(x, 0, 7.0)
    return values


def write_after_row(x):
    if x.stride(-1) == 1 and x.stride(-2) == x.shape[-1] + 3:
        store(x, x.shape[-1], 0.0)
    return load(x)


def read_past_end(x):
    return (
        load(x) + 0 * ctypes.c_float.from_address(x.data_ptr() + 4 * x.numel()).value if x.is_contiguous() else load(x)
    )


def skip_tail(x):
    out = torch.empty(x.shape)
    out[..., :-1] = load(x)[..., :-1]
    return out


def skip_tail_if_strided(x):
    return load(x) if x.stride(-1) == 1 else skip_tail(x)


def product(forward=load, backward=lambda grad, y: load(grad), saved=load):
    """x * y, where `forward` reads y, and in backward `backward` reads the gradient and `saved` reads y."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x, y)
            return load(x) * forward(y)

        @staticmethod
        def backward(ctx, grad):
            x, y = ctx.saved_tensors
            grad = backward(grad, y)
            return grad * saved(y), grad * load(x)

    def multiply(x, y):
        return Product.apply(x, y)

    return multiply


def on_gradient(read):
    return product(backward=lambda grad, y: read(grad))


def operands():
    return [torch.randn(2, 3, 5, requires_grad=True) for _ in range(2)]
