"""What a local trainer inherits."""

import subprocess
import sys

from coach_pipeline import RunContext
from coach_pipeline.training.runners import Program, local_environment

SECRETS = (
    "COACH_WEBHOOK COACH_POSTGRES_URL COACH_REDIS_URL AWS_SECRET_ACCESS_KEY HF_TOKEN "
    "NVIDIA_API_KEY CUDA_LICENCE_TOKEN HTTPS_PROXY PIP_INDEX_URL SSH_AUTH_SOCK ANY_OTHER_NAME"
)
NEEDED = (
    "HOME TMPDIR XDG_CACHE_HOME TORCHINDUCTOR_CACHE_DIR LC_TIME LD_LIBRARY_PATH OMP_NUM_THREADS "
    "MKL_NUM_THREADS NCCL_DEBUG CUDA_HOME PYTORCH_CUDA_ALLOC_CONF CXX"
)


def test_a_local_trainer_gets_what_training_needs_and_no_secret(tmp_path, monkeypatch):
    for name in SECRETS.split():
        monkeypatch.setenv(name, "hunter2")
    for name in NEEDED.split():
        monkeypatch.setenv(name, "1")
    environment = local_environment(Program("local", "", ""), RunContext(tmp_path, device="cpu"))
    script = "import coach_trainer, os; print(*map('='.join, os.environ.items()), sep='\\n')"
    seen = subprocess.check_output([sys.executable, "-P", "-c", script], env=environment, text=True)
    assert "hunter2" not in seen
    assert {f"{name}=1" for name in NEEDED.split()} <= set(seen.splitlines())
