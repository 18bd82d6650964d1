"""A training loop that moves each of a DataLoader's batches with one call."""

import torch

import devbuf.torch


def train(model, optimizer, dataset, device, *, batch_size=64, workers=4):
    """Each sample is a dict of "inputs" and "labels". Returns the losses.

    `pin_memory` stays off. devbuf takes pageable memory at nearly the bus's rate, so the thread
    that pins each batch would only add a copy.
    """
    losses = []
    for batch in torch.utils.data.DataLoader(dataset, batch_size, num_workers=workers):
        batch = devbuf.torch.to(batch, device)
        loss = torch.nn.functional.cross_entropy(model(batch["inputs"]), batch["labels"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses
