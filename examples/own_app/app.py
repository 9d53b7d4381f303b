"""A Hydra app of your own. It has no datamodule configs: the plugin supplies ours.

python examples/own_app/app.py -m datamodule.max_tokens=500,2000
"""

import hydra


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config):
    loader = hydra.utils.instantiate(config.datamodule).train_dataloader()
    print(f"{len(loader)} batches, {loader.plan.padding():.1%} padding")


if __name__ == "__main__":
    main()
