"""The convert_dataset command, from a clone."""

from onefile_rl.convert_dataset import main

if __name__ == "__main__":
    main()
