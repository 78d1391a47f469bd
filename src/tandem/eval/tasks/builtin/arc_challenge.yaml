# Those of ARC's questions that simple retrieval gets wrong.
base: arc_easy
data: hf://datasets/allenai/ai2_arc/ARC-Challenge/test-*.parquet
examples: hf://datasets/allenai/ai2_arc/ARC-Challenge/train-*.parquet
