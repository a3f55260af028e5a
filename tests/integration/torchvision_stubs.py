"""Import this before timm, transformers or peft.

torchvision's wheel cannot load its operators on conda-forge's PyTorch, and then fails to import
unless these two exist. Those packages import it, but call neither.
"""

import torch

if torch.version.cuda is None:
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "() -> ()")
