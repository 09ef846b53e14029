"""The export_onnx command, from a clone."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).resolve().parent.parent))  # where the scripts are
    from onefile_rl.export_onnx import main

    main()
