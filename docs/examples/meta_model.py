"""Builds a model with no memory for its parameters, and gives it those of a checkpoint."""

import torch

import devbuf.torch


def load_model(build, source, device):
    """`build()` makes the model, as `lambda: AutoModelForCausalLM.from_config(config)` does.

    Only its parameters go on the meta device. `with torch.device("meta")` would also wipe the
    buffers that no checkpoint holds, such as the rotary frequencies.

    The stored names must be the model's. Where they are not, as in GPT-2's checkpoint, pass a dict
    of renamed tensors as `source`.
    """

    def to_meta(module, name, it):
        return it if it.is_meta else torch.nn.Parameter(it.to("meta"), it.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        model = build()
    devbuf.torch.load_into(model, source, device=device)
    # The parameters are there already, so this moves only the buffers. As after from_pretrained(),
    # the model is in eval mode.
    return devbuf.torch.to(model, device).eval()
