"""Early stopping for the command line."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import early_stopping
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason as Reason

from lightning_collate.app.messages import say


class EarlyStopping(early_stopping.EarlyStopping):
    """Lightning's, except that a resumed run stays stopped unless it is given more patience."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"patience": self.patience})
        has_more_patience = self.patience > state_dict["patience"]
        if self.stopping_reason is Reason.PATIENCE_EXHAUSTED and has_more_patience:
            self.stopping_reason = Reason.NOT_STOPPED

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= self.stopping_reason is not Reason.NOT_STOPPED

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and self.stopping_reason is not Reason.NOT_STOPPED:
            say(f"Stopped early. {self.stopping_reason_message}")
