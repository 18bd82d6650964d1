"""Moves a PyTorch model's parameters into one Buffer that can be suspended.

    weights = gather_parameters(model)    # before any graph is captured
    weights.suspend()                     # the GPU is free for something else
    weights.resume()                      # the same addresses, so the graphs are still valid

With `suspend(keep=False)`, load new weights after resume(), as with safetensors.load_into.
"""

import torch

import devbuf


def gather_parameters(model):
    parameters = list(model.parameters())  # each tied one once
    sizes = [it.nbytes + -it.nbytes % 256 for it in parameters]
    weights = devbuf.Buffer(sum(sizes), parameters[0].device, suspendable=True)
    start = 0
    for parameter, size in zip(parameters, sizes):
        place = weights[start : start + parameter.nbytes].view(parameter.dtype, parameter.shape)
        devbuf.copy(place, parameter.detach())
        parameter.data = torch.from_dlpack(place)
        start += size
    torch.cuda.empty_cache()  # PyTorch would keep the old bytes
    return weights
