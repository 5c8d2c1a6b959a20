"""What `init.weights` can name: a kept encoder, a run folder, or the hub."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from segexp.errors import UserError
from segexp.files import digest, file_error, replacing
from segexp.models.pretraining.transfer import GREY_MEAN, GREY_STD, EncoderInput, Pretrained
from segexp.models.timm_models import create_features
from segexp.records.checkpoint import read_trained
from segexp.records.folders import RunFolder
from segexp.records.formats import FORMAT_VERSION, Pretraining, check_format
from segexp.specs.data import Plan
from segexp.specs.network import NetworkSpec


class KeptEncoder(BaseModel):
    """The metadata of an encoder file, as JSON under the key `segexp`."""

    format_version: int = FORMAT_VERSION
    spec: dict[str, Any]  # the network's `encoder_choices`
    epoch: int | float
    images_seen: int
    top1: float | None = None  # a classifier's accuracy
    top5: float | None = None
    restoration_error: float | None = None  # after masked pretraining
    train_flops: float | None = None
    synthetic: bool
    input_mean: tuple[float, float, float] = (GREY_MEAN,) * 3
    input_std: tuple[float, float, float] = (GREY_STD,) * 3
    plan: Plan | None = None  # if it learned from scans: what they were made into
    train_scans: list[str] = []  # and their hashes


def keep_encoder(path: Path, encoder: nn.Module, record: KeptEncoder) -> None:
    weights = {name: tensor.cpu().contiguous() for name, tensor in encoder.state_dict().items()}
    with replacing(path) as scratch:
        scratch.write_bytes(save(weights, {"segexp": record.model_dump_json()}))


def read_kept(path: Path) -> KeptEncoder:
    try:
        with safe_open(path, "np") as file:
            record = KeptEncoder.model_validate_json((file.metadata() or {})["segexp"])
    except OSError as error:
        raise file_error("read", path, error) from error
    except (SafetensorError, KeyError, ValidationError) as error:
        raise UserError(
            f"{path} is damaged, or is not an encoder file from `segexp pretrain`. init.weights "
            "takes such a file, a run folder, or `hub`."
        ) from error
    check_format(record.format_version, path)
    return record


def load_pretrained(spec: NetworkSpec) -> Pretrained | None:
    if spec.init.weights is None:
        return None
    if spec.init.name == "finetune":
        return _from_network(Path(spec.init.weights).expanduser(), whole=True)
    if spec.init.weights == "hub":
        return _from_hub(spec.model.encoder)
    run = RunFolder(path := Path(spec.init.weights).expanduser())
    if kept := run.kept_encoders():
        if not run.summary.exists():
            raise UserError(f"{path} has not finished. Name one file, such as {kept[-1]}.")
        return _from_file(kept[-1])
    is_network = path.is_dir() or path.suffix == ".ckpt"
    return _from_network(path, whole=False) if is_network else _from_file(path)


def content_digest(pretrained: Pretrained) -> str:
    state = xxhash.xxh3_128()
    for name, tensor in sorted(pretrained.weights.items()):
        state.update(name.encode())
        state.update(tensor.float().numpy().tobytes())
    takes = pretrained.takes
    intensity = [one.model_dump() for one in takes.intensity]
    return digest(state.hexdigest(), takes.scale.tolist(), takes.shift.tolist(), intensity)


def _from_file(path: Path) -> Pretrained:
    kept = read_kept(path)
    with safe_open(path, "pt") as file:
        weights = {name: file.get_tensor(name) for name in file.offset_keys()}
    record = Pretraining(**kept.model_dump(include={"epoch", "images_seen", "top1", "train_flops"}))
    if kept.plan:
        takes = EncoderInput.of_scans(kept.plan, {})
    else:
        takes = EncoderInput.of_photos(kept.input_mean, kept.input_std)
    seen = frozenset(kept.train_scans)
    return Pretrained(str(path), weights, kept.spec, takes, record, train_scans=seen)


def _from_network(path: Path, *, whole: bool) -> Pretrained:
    """A run's folder, or a checkpoint."""
    trained, run = read_trained(path), RunFolder(path)
    spec, plan, weights, record = trained.spec, trained.plan, trained.weights, Pretraining()
    if path.is_dir():
        if not run.summary.exists():
            raise UserError(f"The run {path} has not finished. Repeat its command first.")
        summary = run.read_summary()
        if summary.status != "finished":
            raise UserError(f"The run {path} {summary.status}, so it has no weights to give.")
        record = Pretraining(
            epoch=round(trained.record["history"][-1]["epoch"], 2),
            images_seen=summary.steps * summary.batch_size,
            train_flops=summary.train_flops,
        )
    if not trained.has_architecture:
        raise UserError(f"{path} does not say how to build its network. Train it in Python.")
    if not whole and spec.model.architecture != "unet":
        raise UserError(
            f"{path} trained {spec.model.architecture}, which is not our U-Net. Use init=finetune."
        )
    encoder = {
        k.removeprefix("encoder."): v for k, v in weights.items() if k.startswith("encoder.")
    }
    return Pretrained(
        str(path),
        weights if whole else encoder,
        spec.encoder_choices(),
        EncoderInput.of_scans(plan, weights),
        record,
        (spec, plan) if whole else None,
        frozenset(trained.record["train_scans"]),
    )


@lru_cache(maxsize=1)  # a study asks once for each of its runs
def _from_hub(name: str) -> Pretrained:
    features = create_features(name, 3, from_hub=True)
    weights = {f"features.{key}": tensor for key, tensor in features.state_dict().items()}
    config = features.pretrained_cfg
    takes = EncoderInput.of_photos(config["mean"], config["std"])
    return Pretrained(f"the hub's {name}", weights, {}, takes)
