"""The shared equivariance assertion, which is applied to every layer."""

import torch


def assert_commutes(layer, inputs, transform_input, transform_output, tolerance=1e-9):
    """Transforming the input equals transforming the output, within `tolerance` times the output's deviation."""
    expected = transform_output(layer(inputs))
    assert expected.std() > 1e-3
    assert (layer(transform_input(inputs)) - expected).square().mean().sqrt() <= tolerance * expected.std()


def randomize_parameters(layer):
    for parameter in layer.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * parameter.std(correction=0).clamp(0.1, 1)
    return layer
