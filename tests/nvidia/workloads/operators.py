"""Runs the samples of PyTorch's operators, shuffled by a seed: `SEED-PART-PARTS` is one part of them."""

import random
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db

seed, part, parts = map(int, sys.argv[1].split("-"))
operators = list(op_db)
random.Random(seed).shuffle(operators)
warnings.simplefilter("ignore")

samples, refused = 0, set()
for operator in operators[part::parts]:
    supported = operator.supported_dtypes("cuda")
    dtype = torch.float32 if torch.float32 in supported else min(supported, key=str, default=None)
    for sample in operator.sample_inputs("cuda", dtype) if dtype else ():
        try:
            operator(sample.input, *sample.args, **sample.kwargs)
            samples += 1
        except RuntimeError as error:
            refused.add(f"{operator.full_name}: {str(error)[:60]}")
    # After a fault, this raises.
    torch.cuda.synchronize()
print(f"{len(operators[part::parts])} operators, {samples} samples, refused: {sorted(refused)}")
