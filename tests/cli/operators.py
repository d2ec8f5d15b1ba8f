"""Targets for `anystride check`."""

import ctypes
import os
import time

import torch


def sound():
    print("noise from the target")
    return torch.softmax, (torch.randn(3, 5, requires_grad=True),), {"dim": -1}


def viewing():
    return (lambda x, y: x + y.view(-1)), torch.randn(15), torch.randn(3, 5)


def by_keyword():
    return (lambda x: x.view(-1)), {"x": torch.randn(3, 5)}


class _Fragile(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        if x.stride() == (1, 3):
            print("about to fall")
            ctypes.string_at(0)
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        if grad.stride() == (10, 2):
            os._exit(3)
        return 2 * grad.view(-1).view(grad.shape)


def fragile():
    return _Fragile.apply, [torch.randn(3, 5, requires_grad=True)]


def hanging():
    def double(x):
        time.sleep(0 if x.is_contiguous() else 600)
        return 2 * x

    return double, [torch.randn(3, 5)]


def always_crashing():
    return (lambda x: os.abort()), [torch.ones(3)]


def crashing_on_equal_values():
    return (lambda x: os.abort() if x.min() == x.max() else 2 * x), [torch.randn(3)]


def mismatched():
    return torch.mm, [torch.ones(3, 5), torch.ones(3, 5)]


def bare():
    return torch.ones(3)


def raising():
    raise KeyError("no such weights")


def exiting():
    os._exit(5)
