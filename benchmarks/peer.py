"""Tuned timm: the loop of its training script, from its own parts. Prints {"top1": ...}.

DATA has train/ and val/ class folders.
"""

import argparse
import json
import os
from functools import partial

import timm
import torch
from timm.data import create_dataset, create_loader, resolve_model_data_config
from timm.optim import create_optimizer_v2, muon
from timm.scheduler import CosineLRScheduler

SETTINGS = {
    "fine-tune": {
        "model": "resnet18.a1_in1k",
        "size": 160,
        "epochs": 4,
        "opt": "adamw",
        "lr": 1e-3,
        "decay": 0.01,
        "batch": 32,
        "area": 0.5,
    },
    "whole": {
        "model": "convnext_tiny.in12k_ft_in1k",
        "size": 128,
        "epochs": 3,
        "opt": "adamw",
        "lr": 1.5e-4,
        "decay": 0.05,
        "batch": 32,
        "area": 0.6,
    },
    "scratch": {
        "model": "resnet10t",
        "size": 96,
        "epochs": 7,
        "opt": "muon",
        "lr": 0.01,
        "decay": 0.05,
        "batch": 128,
        "area": 0.35,
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("race", choices=SETTINGS)
    parser.add_argument("data")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", type=int)
    parser.add_argument("--epochs", type=int)
    given = parser.parse_args()
    run = argparse.Namespace(**SETTINGS[given.race] | {k: v for k, v in vars(given).items() if v is not None})
    torch.manual_seed(run.seed)

    cuda = torch.cuda.is_available()
    device = torch.device("cuda" if cuda else "cpu")
    torch.backends.cudnn.benchmark = True
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False) if cuda else native
    autocast = partial(torch.autocast, device.type, torch.bfloat16, enabled=bfloat16)
    if not bfloat16:  # timm's Muon would emulate it, many times slower.
        muon.zeropower_via_newtonschulz = partial(muon.zeropower_via_newtonschulz, dtype=torch.float32)

    train, val = (create_dataset("", f"{run.data}/{split}", search_split=False) for split in ("train", "val"))
    model = timm.create_model(run.model, pretrained=run.race != "scratch", num_classes=len(train.reader.class_to_idx))
    model.to(device, memory_format=torch.channels_last)
    config = resolve_model_data_config(model)
    loader = partial(
        create_loader,
        input_size=(3, run.size, run.size),
        batch_size=run.batch,
        mean=config["mean"],
        std=config["std"],
        num_workers=max(1, os.cpu_count() - 2) if cuda else 1,
        device=device,
        pin_memory=cuda,
    )
    batches = loader(train, is_training=True, scale=(run.area, 1), color_jitter=None)
    optimizer = create_optimizer_v2(model, run.opt, lr=run.lr, weight_decay=run.decay)
    schedule = CosineLRScheduler(
        optimizer, run.epochs * len(batches), warmup_t=len(batches), warmup_lr_init=1e-5, t_in_epochs=False
    )

    step = 0
    for _ in range(run.epochs):
        for images, labels in batches:
            with autocast():
                logits = model(images.contiguous(memory_format=torch.channels_last))
                loss = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            schedule.step_update(step)

    model.eval()
    right = 0
    with torch.no_grad(), autocast():
        for images, labels in loader(val, crop_pct=0.95, interpolation="bicubic"):
            right += (model(images.contiguous(memory_format=torch.channels_last)).argmax(1) == labels).sum().item()
    print(json.dumps({"top1": 100 * right / len(val)}))


if __name__ == "__main__":
    main()
