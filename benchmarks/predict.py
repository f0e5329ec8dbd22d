"""Label a folder with a plain timm loop and with trickbag, as whole processes, and one image from the ONNX file.

Usage: python benchmarks/predict.py RUN FOLDER    (RUN is of a timm network, and has been exported)
"""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

TIMM_LOOP = """
import sys, timm, torch
model = timm.create_model(f"local-dir:{sys.argv[1]}", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
images = timm.data.ImageDataset(sys.argv[2], transform=transform)
with torch.inference_mode():
    for batch, _ in torch.utils.data.DataLoader(images, 32):
        print(*model(batch).softmax(1).argmax(1).tolist())
"""


def seconds(*arguments):
    started = time.monotonic()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.monotonic() - started


if __name__ == "__main__":
    run, folder = map(Path, sys.argv[1:])
    predict = ("-m", "trickbag", "predict")
    timm_seconds = seconds("-c", TIMM_LOOP, run, folder)
    print(f"| Predictor | Seconds | Speed-up |\n|---|---|---|\n| timm | {timm_seconds:.1f} | |", flush=True)
    for model in (run, *sorted(run.glob("*.onnx"))):
        ours = seconds(*predict, model, folder)
        print(f"| {'The run' if model == run else model.name} | {ours:.1f} | {timm_seconds / ours:.1f}x |", flush=True)
    image = next(folder.rglob("*.jpg"))
    print(f"\nOne image: {median(seconds(*predict, run / 'model.onnx', image) for _ in range(5)):.2f} s")
