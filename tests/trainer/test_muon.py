import copy

import pytest
import torch
from torch import nn

from coach_trainer.loop.muon import Muon


def step(optimisers, weights, seed):
    for weight in weights:
        gradient = torch.randn(weight.numel(), generator=torch.Generator().manual_seed(seed))
        weight.grad = gradient.reshape(weight.shape)
    for optimiser in optimisers:
        optimiser.step()


@pytest.mark.parametrize("shape", [(16, 32, 3, 3), (96, 24, 1, 1), (32, 32)])
def test_it_equals_pytorchs_muon_on_wide_layers_and_adamw_on_the_rest(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours = [nn.Parameter(start.clone()), nn.Parameter(torch.ones(4, 32))]
    theirs = [nn.Parameter(start.flatten(1).clone()), nn.Parameter(torch.ones(4, 32))]
    options = {"lr": 0.1, "weight_decay": 0.1}
    muon = Muon(ours, torch.float32, **options)
    peers = [
        torch.optim.Muon(theirs[:1], ns_steps=3, adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW(theirs[1:], **options),
    ]
    for seed in range(3):
        step([muon], ours, seed)
        step(peers, theirs, seed)
    assert (ours[0] - start).abs().mean() > 0.03
    torch.testing.assert_close(ours[0].flatten(1), theirs[0], atol=0.005, rtol=0)  # Theirs is bf16.
    torch.testing.assert_close(ours[1], theirs[1])


def test_it_goes_on_from_its_saved_state():
    weights = [nn.Parameter(torch.ones(16, 16)), nn.Parameter(torch.ones(16))]
    unbroken = Muon(weights, torch.float32, fused=True)
    step([unbroken], weights, 0)
    copies = copy.deepcopy(weights)
    resumed = Muon(copies, torch.float32, fused=True)
    resumed.load_state_dict(copy.deepcopy(unbroken.state_dict()))
    step([unbroken, resumed], [*weights, *copies], 1)
    assert all(map(torch.equal, weights, copies))


def test_a_step_that_overflows_in_fp16_changes_no_weight():
    weight = nn.Parameter(torch.ones(16, 16))
    muon, scaler = Muon([weight], torch.float32, fused=True), torch.GradScaler("cpu")
    scaler.scale(weight.sum() * float("inf")).backward()
    scaler.step(muon)
    assert torch.equal(weight, torch.ones(16, 16))
