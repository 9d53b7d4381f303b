"""A task DataModule with one thing changed: long sentences are drawn more often.

lightning-collate --config-dir examples/favour_long datamodule=favour_long
"""

from lightning_collate import Seq2SeqDataModule


class FavourLong(Seq2SeqDataModule):
    def sample_weights(self, dataset):
        return self.sample_sizes(dataset, "train").sum(axis=1)
