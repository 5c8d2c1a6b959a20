name: adam
lr: 1e-3
schedule: cosine
warmup: 0.05
