"""A projection split into heads, in such a way that kernels can write its gradient in place."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

Shapes = Sequence[tuple[int, ...]]


def sections(x: torch.Tensor, shapes: Shapes) -> list[torch.Tensor]:
    """Views [T, *shape] of consecutive columns of x [T, C]. Each may go to one kernel that uses its `gradient_home`."""
    room: list[torch.Tensor] = []
    parts = list(_Sections.apply(x, shapes, room))
    form = x.shape, x.dtype, x.device
    for number, part in enumerate(parts):
        part.gradient_home = partial(_home, room, form, shapes, number)
    return parts


def _views(x: torch.Tensor, shapes: Shapes) -> tuple[torch.Tensor, ...]:
    columns = x.split([math.prod(shape) for shape in shapes], dim=1)
    return tuple(part.unflatten(1, shape) for part, shape in zip(columns, shapes, strict=True))


def _home(room: list[torch.Tensor], form: tuple[Any, ...], shapes: Shapes, number: int) -> torch.Tensor:
    if not room:
        room.append(torch.empty(form[0], dtype=form[1], device=form[2]))
    return _views(room[0], shapes)[number]


class _Sections(torch.autograd.Function):
    """Autograd's own backward pass would concatenate the sections' gradients."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, shapes: Shapes, room: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        ctx.shapes, ctx.room, ctx.whole = shapes, room, x.shape
        return _views(x, shapes)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        whole = ctx.room.pop() if ctx.room else gradients[0].new_empty(ctx.whole)
        for home, gradient in zip(_views(whole, ctx.shapes), gradients, strict=True):
            if home.data_ptr() != gradient.data_ptr():
                home.copy_(gradient)
        return whole, None, None
