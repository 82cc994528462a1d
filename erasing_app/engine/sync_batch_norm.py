"""`--trainer.sync_batchnorm` for batch normalization layers that are fused with other operations."""

from functools import cache

from lightning.pytorch.plugins import TorchSyncBatchNorm
from torch import nn


class FusedSyncBatchNorm(TorchSyncBatchNorm):
    """Subclasses each layer. Lightning's plugin replaces it, dropping its pooling, shortcut and activation."""

    def apply(self, model: nn.Module) -> nn.Module:
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) and not isinstance(layer, nn.SyncBatchNorm):
                layer_class: type = type(layer)
                layer.__class__ = _create_sync_batch_norm_subclass(layer_class)
                vars(layer).update(process_group=None)
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        for layer in model.modules():
            if type(layer).__bases__[1:] == (nn.SyncBatchNorm,):
                layer.__class__ = type(layer).__bases__[0]
        return model


@cache
def _create_sync_batch_norm_subclass(layer_class: type) -> type:
    """Return a subclass of `layer_class` whose `super().forward` is `SyncBatchNorm.forward`."""
    return type(f"Sync{layer_class.__name__}", (layer_class, nn.SyncBatchNorm), {})
