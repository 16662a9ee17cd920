"""`python -m benchmark.pretraining`: prints the figures of `docs/pretraining.md`."""

import argparse

import torch

import sb3_dpg
from benchmark.pretraining import measurements

SECTIONS = {
    "plants": measurements.measure_plants,
    "locomotion": measurements.measure_locomotion,
    "speed": measurements.measure_speed,
}
CLASS_NAMES = ["LayerNormTD3", "BatchNormDDPG", "COPDAC", "COPDACGQ"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmark.pretraining", description=__doc__)
    parser.add_argument("section", choices=SECTIONS)
    parser.add_argument("--classes", nargs="+", choices=CLASS_NAMES, default=CLASS_NAMES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    torch.set_num_threads(1)
    for class_name in args.classes:
        for line in SECTIONS[args.section](getattr(sb3_dpg, class_name), args.seeds):
            print(class_name, line, flush=True)
