"""Finds and fetches base weights. They live in the Hugging Face cache, shared by all homes."""

import re
from fnmatch import fnmatch
from pathlib import Path

from coach_pipeline.contract.events import Listener, Notice, Warned, ignore
from coach_pipeline.contract.job import BaseWeights
from coach_runtime.errors import ModelError, SetupError
from coach_runtime.storage import file_sha256, json_sha256

_LICENCE = "LICEN[SC]E*"
_WANTED = ["*.json", "*.txt", "model*.safetensors", _LICENCE]
_NEED_A_LICENCE = ("facebook/sam3",)  # Their terms must travel with a tuned model.
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
# So that every machine gets the same weights, whatever their owners change.
PINNED = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/sam2.1-hiera-tiny": "de431c4043854a71d8101e17995dfe596bf101a5",
    "facebook/sam3": "3c879f39826c281e95690f02c7821c4de09afae7",
    "google/owlvit-base-patch32": "cbc355fb364588351c5d51c7f74465e8e7ec6f72",
    "timm/mobilenetv3_large_100.ra_in1k": "96f46a1c52932f27492dff66c72378eb99b443a7",
}


def base_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _is_wanted(path.name) and path.is_file())


def _is_wanted(name: str) -> bool:
    return "/" not in name and any(fnmatch(name, pattern) for pattern in _WANTED)


def resolve(source: str, emit: Listener = ignore) -> BaseWeights:
    """Find and hash the weights of a folder, or of `ID[@REVISION]`, downloading if need be."""
    folder = Path(source).expanduser()
    if folder.suffix in (".pt", ".pth", ".bin", ".safetensors") and not folder.is_dir():
        raise ModelError(
            f"checkpoint {source} is a single file. Give the folder that holds model.safetensors "
            "with its config.json and tokenizer. Meta's sam3.pt names its tensors differently: the "
            "same weights are model.safetensors in facebook/sam3, from `coach fetch-base sam3`."
        )
    is_from_hub = not folder.is_dir()
    if is_from_hub:
        if not _HUB_ID.fullmatch(source):
            raise SetupError(
                f"The weights {source} are missing: that is neither a folder nor a hub id. "
                "Fix `checkpoint`, or unset it to use the base model."
            )
        fetched = find_fetched(source)
        if not fetched:
            emit(Notice(message=f"Downloading {source} from the Hugging Face hub."))
        folder = fetched or fetch(source)
        hub_id, _ = _id_and_revision(source)
        if hub_id in _NEED_A_LICENCE and not any(folder.glob(_LICENCE)):
            _fetch_licence(hub_id, folder, emit)
    if missing := _missing_files(folder):
        raise SetupError(
            f"The weights in {folder} are incomplete: there is no {missing}. Save the model and "
            "its tokenizer there with transformers' save_pretrained, or run `coach fetch-base`."
        )
    hashes = [(path.name, file_sha256(path)) for path in base_files(folder)]
    return BaseWeights(
        source=source,
        revision=folder.name if is_from_hub else None,
        folder=str(folder.absolute()),
        sha256=json_sha256([pair for pair in hashes if not fnmatch(pair[0], _LICENCE)]),
        sha256_with_licence=json_sha256(hashes),
    )


def _id_and_revision(source: str) -> tuple[str, str | None]:
    hub_id, _, revision = source.partition("@")
    return hub_id, revision or PINNED.get(hub_id)


def _fetch_licence(hub_id: str, snapshot: Path, emit: Listener) -> None:
    """Add the licence to a snapshot that another program fetched without it."""
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(hub_id, "LICENSE", revision=snapshot.name)
    except Exception as error:  # Only its kind is shown, as in `fetch`.
        message = (
            f"The LICENSE of {hub_id} could not be downloaded ({type(error).__name__}), so the "
            f"tuned model will lack it. Run `coach fetch-base`, or copy it into {snapshot}."
        )
        emit(Warned(message=message))


def find_again(base: BaseWeights | None, emit: Listener) -> BaseWeights | None:
    """Find the very weights that a run was tuned on, without which its model.pt means nothing."""
    if base is None or base.folder is None:
        return base
    source = base.folder if Path(base.folder).is_dir() else base.source
    commit = Path(base.folder).name  # The hub's cache names a snapshot's folder so.
    if _HUB_ID.fullmatch(source) and _COMMIT.fullmatch(commit):
        source = f"{_id_and_revision(source)[0]}@{commit}"
    found = resolve(source, emit)
    if not found.are(base):
        raise ModelError(
            f"The base weights {base.source} have changed since this run was trained. Restore them "
            "or train again."
        )
    return found.model_copy(update={"source": base.source, "revision": base.revision})


def _missing_files(folder: Path) -> str:
    needs = [["config.json"], ["model*.safetensors"]]
    names = [path.name for path in base_files(folder)]
    if "config.json" not in names or b'"text_config' in (folder / "config.json").read_bytes():
        needs.append(["tokenizer.json", "vocab.json"])
    return ", ".join(
        patterns[0].replace("*", "")
        for patterns in needs
        if not any(fnmatch(name, pattern) for name in names for pattern in patterns)
    )


def find_fetched(source: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    hub_id, revision = _id_and_revision(source)
    config = try_to_load_from_cache(hub_id, "config.json", revision=revision)
    if isinstance(config, str) and not _missing_files(Path(config).parent):
        return Path(config).parent
    return None


def fetch(source: str) -> Path:
    """Download with the user's own token, which stays inside huggingface_hub."""
    from huggingface_hub import get_token, hf_hub_download, model_info

    hub_id, revision = _id_and_revision(source)
    try:
        # File by file, as transformers does: a mirror may lack the listing that a snapshot needs.
        for file in model_info(hub_id, revision=revision).siblings or ():
            if _is_wanted(file.rfilename) and file.rfilename != "config.json":
                hf_hub_download(hub_id, file.rfilename, revision=revision)
        # Last, so that a download that was cut short does not look whole.
        folder = Path(hf_hub_download(hub_id, "config.json", revision=revision)).parent
    except Exception as error:  # The hub's client lets its transport's errors through too.
        status = _http_status(error)
        if status in (401, 403):
            step = (
                "Your token was refused: use one of that account's that can read gated models."
                if get_token()
                else "Then run `hf auth login`, or set HF_TOKEN."
            )
            raise SetupError(
                f"The weights of {hub_id} are missing, and the hub answered {status}: the model is "
                f"gated or private. Ask for access at https://huggingface.co/{hub_id} and wait for "
                f"approval. {step} `coach fetch-base` tries again."
            ) from None
        # Only the kind of error: its text can quote the request's headers.
        reason = f"the hub answered {status}" if status else type(error).__name__
        raise SetupError(
            f"The weights of {source} are missing and could not be downloaded ({reason}). Check "
            "the name and the network and run `coach fetch-base`, or set `checkpoint` to a folder."
        ) from None
    if missing := _missing_files(folder):
        raise SetupError(
            f"{hub_id} has no {missing} here. Check the network and run `coach fetch-base` again, "
            "or choose a model that was saved as safetensors."
        )
    return folder


def _http_status(error: BaseException | None) -> int | None:
    while error is not None:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return int(status)
        error = error.__cause__
    return None
