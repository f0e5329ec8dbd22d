"""The linear probe: logistic regression on a frozen DINOv2's features. Prints {"top1": ...}.

DATA has train/ and val/ class folders.
"""

import argparse
import json
import os

import timm
import torch
from timm.data import resolve_model_data_config
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

MODEL = "vit_small_patch14_dinov2.lvd142m"
L2 = 0.01


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--size", type=int, default=224, help="a multiple of 14")
    parser.add_argument("--seed", type=int, help="it has no effect: nothing here is random")
    given = parser.parse_args()

    cuda = torch.cuda.is_available()
    device = torch.device("cuda" if cuda else "cpu")
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False) if cuda else native
    model = timm.create_model(MODEL, pretrained=True, num_classes=0, img_size=given.size).to(device).eval()
    config = resolve_model_data_config(model)
    squash = transforms.Resize((given.size, given.size), transforms.InterpolationMode.BICUBIC)
    prepare = transforms.Compose([squash, transforms.ToTensor(), transforms.Normalize(config["mean"], config["std"])])

    def features(split):
        workers = max(1, os.cpu_count() - 2) if cuda else 1
        batches = DataLoader(ImageFolder(f"{given.data}/{split}", prepare), 256 if cuda else 32, num_workers=workers)
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            pairs = [(model(images.to(device)).float(), labels.to(device)) for images, labels in batches]
        return map(torch.cat, zip(*pairs, strict=True))

    (train, labels), (val, val_labels) = features("train"), features("val")
    train, val = ((each - train.mean(0)) / train.std(0).clamp(min=1e-6) for each in (train, val))
    head = torch.nn.Linear(train.shape[1], int(labels.max()) + 1, device=device)
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        (value := F.cross_entropy(head(train), labels) + L2 * head.weight.square().sum()).backward()
        return value

    optimizer.step(loss)
    print(json.dumps({"top1": 100 * (head(val).argmax(1) == val_labels).float().mean().item()}))


if __name__ == "__main__":
    main()
