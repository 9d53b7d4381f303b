"""Train, test, predict or inspect: `python train.py --help`."""

from lightning_collate.app.main import main

if __name__ == "__main__":
    main()
