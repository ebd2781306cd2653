"""The state of interrupted training."""

import json
import logging
import time
from collections import defaultdict

import safetensors.torch
import torch
from torch import Tensor, nn
from upath import UPath

from grimp_ops.storage.atomic import write_bytes_atomically
from grimp_ops.storage.migrations import FORMAT_VERSION
from grimp_ops.storage.records import compute_checksum

logger = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_SECONDS = 10.0
_CHECKPOINT_FILE = "checkpoint.bin"


class Checkpoint:
    """Lets interrupted training resume, and end with the same weights. Without a directory it does nothing.

    The file has a checksum, a space, and safetensors whose keys are JSON pairs of an owner and a name. The owner of
    the optimizer's state is the index of its parameter.
    """

    def __init__(self, directory: UPath | None, network: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._path = None if directory is None else directory / _CHECKPOINT_FILE
        self._network, self._optimizer = network, optimizer
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._last_save_time = time.monotonic()

    def save_if_due(self, loss_history: list[float]) -> None:
        if self._path is None or time.monotonic() - self._last_save_time < CHECKPOINT_INTERVAL_SECONDS:
            return
        losses = torch.tensor(loss_history, dtype=torch.float64)
        states = [
            ("trainer", {"format_version": torch.tensor(FORMAT_VERSION), "loss_history": losses}),
            ("network", self._network.state_dict()),
            *enumerate(self._optimizer.state[parameter] for parameter in self._parameters),
        ]
        content = safetensors.torch.save(
            {json.dumps([owner, name]): t.contiguous() for owner, state in states for name, t in state.items()}
        )
        write_bytes_atomically(self._path, compute_checksum(content).encode() + b" " + content)
        self._last_save_time = time.monotonic()

    def restore_state(self) -> list[float]:
        """Load the network and the optimizer, and return the loss history. An unusable file gives []."""
        stored = self._path.read_bytes() if self._path is not None and self._path.exists() else b""
        expected_checksum, _, content = stored.partition(b" ")
        if compute_checksum(content).encode() != expected_checksum:
            return []
        states: dict[str | int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in safetensors.torch.load(content).items():
            owner, name = json.loads(key)
            states[owner][name] = tensor
        if states["trainer"].get("format_version") != FORMAT_VERSION:  # it belongs to another training schedule
            return []
        self._network.load_state_dict(states["network"])
        for index, parameter in enumerate(self._parameters):
            state = states.get(index, {})
            self._optimizer.state[parameter] = {name: tensor.to(parameter.device) for name, tensor in state.items()}
        logger.info("Resuming training from a checkpoint")
        return states["trainer"]["loss_history"].tolist()
