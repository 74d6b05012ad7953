"""The third-party packages whose import behaviour is known. Importing any other ends a script's import prefix."""

PRELOADED = frozenset(
    "torch numpy torchvision torchaudio torchgen functorch einops safetensors timm transformers accelerate peft "
    "diffusers datasets tokenizers huggingface_hub scipy pandas sklearn PIL cv2 h5py pyarrow sympy tqdm "
    "evaluate trl lightning lightning_fabric pytorch_lightning torchmetrics".split()
)
"""The fork server imports these, in the script's order. It rejects one that reads a per-worker environment variable,
starts a thread, opens a file or initializes CUDA."""

INDEPENDENT = frozenset(
    "absl addict attr attrs blobfile click dacite docopt easydict filelock fire fsspec ftfy hydra jsonargparse "
    "jsonlines lightning_utilities loguru matplotlib ml_collections more_itertools msgspec munch omegaconf orjson "
    "packaging prettytable psutil pydantic regex requests rich ruamel simple_parsing six tabulate termcolor tiktoken "
    "toml tomli typer typing_extensions tyro ujson wandb yacs yaml".split()
)
"""Each worker imports these itself. They neither import torch nor set anything that it reads."""

MAY_LOAD_NUMPY = frozenset("matplotlib ml_collections wandb".split())
"""Independent packages after whose import it may be too late to set the size of NumPy's thread pool."""

IMPORTING_TORCH = frozenset("lightning lightning_fabric pytorch_lightning torchmetrics".split())
"""These import torch without first setting anything that it reads, so torch is preloaded even if they are unsafe."""

KNOWN = PRELOADED | INDEPENDENT
