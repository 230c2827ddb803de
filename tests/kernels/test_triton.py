import os
import subprocess
import sys
from pathlib import Path

import torch


def test_triton_kernels_equal_their_references():
    """Triton chooses its interpreter on import, so the cases get a process of their own."""
    environment = os.environ | ({} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"})
    cases = Path(__file__).with_name("triton_cases.py")
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases], env=environment, check=True)
