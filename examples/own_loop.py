"""A plain PyTorch loop with Onward's telemetry. Run it, kill it, run it again, then: onward report runs/own_loop"""

from pathlib import Path

import torch
from torch import nn

from onward import telemetry

ITERATIONS, BATCH = 5000, 256
CHECKPOINT = Path("runs/own_loop/model.pt")

telemetry.configure("runs/own_loop", global_batch_size=BATCH, train_iterations_target=ITERATIONS)

with telemetry.application():
    with telemetry.model_init():
        model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    start = 0
    if CHECKPOINT.exists():
        with telemetry.checkpoint_load():
            start, weights = torch.load(CHECKPOINT)
            model.load_state_dict(weights)

    with telemetry.training_loop(train_iterations_start=start):
        for iteration in range(start + 1, ITERATIONS + 1):
            x = torch.randn(BATCH, 64)
            with telemetry.training_iteration():
                with telemetry.timed_span("forward"):
                    loss = nn.functional.mse_loss(model(x), x[:, :4].sin().sum(1, keepdim=True))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            telemetry.log(loss=loss)
            if iteration % 250 == 0:
                with telemetry.checkpoint_save(iteration):
                    torch.save((iteration, model.state_dict()), scratch := CHECKPOINT.with_suffix(".tmp"))
                    scratch.replace(CHECKPOINT)
