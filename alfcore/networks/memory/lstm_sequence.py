"""An LSTM over a whole sequence as one operation of autograd, for eager training.

Recording each step costs more than its arithmetic. Here the forward pass records nothing, and the
backward pass works out the slopes of all steps at once, so that its loop only carries gradients.
"""

from typing import Any

import torch
from torch import Tensor


def lstm_cell(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The next hidden state and cell, from the inputs of the four gates, `[B, 4 * size]`."""
    write, keep, content, show = gates.chunk(4, -1)
    cell = keep.sigmoid() * cell + write.sigmoid() * content.tanh()
    return show.sigmoid() * cell.tanh(), cell


class LSTMSequence(torch.autograd.Function):
    """Gives the hidden states and the cells after all steps, each `[T, B, size]`.

    The backward pass reads only arguments and results, so it can be differentiated in turn.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(
        inputs: Tensor, weight: Tensor, hidden: Tensor, cell: Tensor, first: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`inputs` are the gates' own, `[T, B, 4 * size]`, and `first` is `[T, B, 1]`."""
        hiddens, cells, zero, transposed = [], [], hidden.new_zeros(()), weight.T
        for now, restarts in zip(inputs, first, strict=True):
            hidden, cell = torch.where(restarts, zero, hidden), torch.where(restarts, zero, cell)
            hidden, cell = lstm_cell(now.addmm(hidden, transposed), cell)
            hiddens.append(hidden)
            cells.append(cell)
        return torch.stack(hiddens), torch.stack(cells)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs, *output)

    @staticmethod
    def backward(ctx: Any, d_hiddens: Tensor, d_cells: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, hidden, cell, first, hiddens, cells = ctx.saved_tensors
        old_hiddens, old_cells = _incoming(hidden, hiddens, first), _incoming(cell, cells, first)
        write, keep, content, show = (inputs + old_hiddens @ weight.T).chunk(4, -1)
        write, keep, content, show = write.sigmoid(), keep.sigmoid(), content.tanh(), show.sigmoid()
        shown, goes_on = cells.tanh(), (~first).to(inputs.dtype)
        cell_slopes = show * (1 - shown.square())
        gate_slopes = [  # of the cell for the first three gates, of the hidden state for the last
            content * write * (1 - write),
            old_cells * keep * (1 - keep),
            write * (1 - content.square()),
            shown * show * (1 - show),
        ]
        columns = d_hiddens, d_cells, cell_slopes, torch.cat(gate_slopes, -1), keep * goes_on
        steps = list(zip(*columns, goes_on, strict=True))

        d_hidden, d_cell, d_gates = torch.zeros_like(hidden), torch.zeros_like(cell), []
        for from_hidden, from_cell, cell_slope, gate_slope, kept, continues in reversed(steps):
            d_hidden = d_hidden + from_hidden
            d_cell = (d_cell + from_cell).addcmul(d_hidden, cell_slope)
            d_gates.append(torch.cat([d_cell, d_cell, d_cell, d_hidden], -1) * gate_slope)
            d_hidden, d_cell = d_gates[-1].mm(weight) * continues, d_cell * kept
        d_inputs = torch.stack(d_gates[::-1])
        d_weight = d_inputs.flatten(0, 1).T @ old_hiddens.flatten(0, 1)
        return d_inputs, d_weight, d_hidden, d_cell, None


def _incoming(initial: Tensor, results: Tensor, first: Tensor) -> Tensor:
    """The state that went into each step."""
    return torch.where(first, 0.0, torch.cat([initial[None], results[:-1]]))
