"""Run an `nn.GRU` over one long sequence: in NumPy on the CPU, and in chunks on other devices.

One step multiplies only a few thousand numbers, so call overhead dominates on the CPU. `nn.GRU`
records about a dozen autograd operations per step. Here a step takes nine NumPy calls forward and
four backward, and everything else is vectorized over the sequence.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import add, multiply, subtract, tanh
from scipy.special import expit
from torch import Tensor, nn

_MAX_CUDNN_STEPS = 2**15  # cuDNN rejects much longer sequences


def run_gru(gru: nn.GRU, compute_inputs: Callable[[Tensor | None], Tensor]) -> Tensor:
    """Return the (steps, hidden_size) outputs of `gru`, from a zero initial state.

    Args:
        gru: A single unidirectional layer with biases.
        compute_inputs: Given None, returns the (steps, input_size) inputs. Given a weight of
            (outputs, input_size), returns `inputs @ weight.T`, for which it may have a shortcut.
    """
    input_weight, hidden_weight, input_bias, hidden_bias = gru.parameters()
    if input_weight.is_cpu:
        apply: Any = _GruRecurrence.apply
        states: Tensor = apply(
            compute_inputs(input_weight) + input_bias, hidden_weight, hidden_bias
        )
        return states
    outputs, state = [], None
    for chunk in torch.split(compute_inputs(None), _MAX_CUDNN_STEPS):
        output, state = gru(chunk, state)
        outputs.append(output)
    return torch.cat(outputs)


class _GruRecurrence(torch.autograd.Function):
    """Maps (steps, 3 * hidden_size) projected inputs, `weight_hh` and `bias_hh` to the states."""

    @staticmethod
    def forward(context: Any, projected_inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        inputs, matrix = projected_inputs.detach().numpy(), weight.detach().numpy()
        step_count, size = len(inputs), matrix.shape[1]
        # Columns: the reset gate, the update gate, and the candidate's term W_hn h + b_hn.
        gates = np.tile(bias.detach().numpy(), (step_count, 1))
        gates[:, : 2 * size] += inputs[:, : 2 * size]
        candidates = inputs[:, 2 * size :].copy()
        states = np.zeros((step_count + 1, size), inputs.dtype)
        product, buffer, state = np.empty_like(gates[0]), np.empty_like(states[0]), states[0]
        transposed = np.ascontiguousarray(matrix.T)
        for row, reset_and_update, reset, update, hidden_term, candidate, next_state in zip(
            gates, gates[:, : 2 * size], *np.split(gates, 3, 1), candidates, states[1:], strict=True
        ):
            add(row, state.dot(transposed, product), row)
            expit(reset_and_update, reset_and_update)
            tanh(add(candidate, multiply(reset, hidden_term, buffer), candidate), candidate)
            multiply(subtract(state, candidate, buffer), update, buffer)
            state = add(candidate, buffer, next_state)
        context.saved_arrays = matrix, gates, candidates, states[:-1]
        return torch.from_numpy(states[1:])

    @staticmethod
    def backward(context: Any, *output_grads: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        matrix, gates, candidates, previous_states = context.saved_arrays
        reset, update, hidden_term = np.split(gates, 3, 1)
        # Partial derivatives of each new state with respect to the pre-activations.
        d_candidate = (1 - update) * (1 - candidates * candidates)
        d_hidden_term = d_candidate * reset
        d_reset = d_hidden_term * hidden_term * (1 - reset)
        d_update = (previous_states - candidates) * update * (1 - update)
        # The loop turns these into gradients in place. The last is the direct path from the
        # previous state.
        partials = np.stack([d_reset, d_update, d_hidden_term, update], 1)
        gate_grads = partials.reshape(len(gates), -1)[:, : len(matrix)]
        state_grads = output_grads[0].numpy().copy()
        carry = np.zeros_like(state_grads[0])
        for state_grad, partial, gate_grad, direct_grad in zip(
            state_grads[::-1], partials[::-1], gate_grads[::-1], partials[::-1, 3], strict=True
        ):
            multiply(partial, add(state_grad, carry, state_grad), partial)
            add(gate_grad.dot(matrix, carry), direct_grad, carry)
        input_grads = np.hstack([gate_grads[:, : 2 * len(carry)], state_grads * d_candidate])
        gate_tensor = torch.from_numpy(gate_grads)
        weight_grad = gate_tensor.T @ torch.from_numpy(previous_states)
        return torch.from_numpy(input_grads), weight_grad, gate_tensor.sum(0)
