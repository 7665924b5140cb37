model: {name: convnet, args: {filters: [2], hidden: [4], batch_norm: true, dropout: 0.2, weight_decay: 0.01}}
data: {name: digits, preprocess: augment.py:noisy}
devices: {count: 2}
step: {xla: false}
optimizer: {name: adam, learning_rate: 0.01, schedule: {name: cosine}}
train: {batch_size: 15, steps: 12, ema: 0.9, log_every: 2, checkpoint_every: 6}
output_dir: run
