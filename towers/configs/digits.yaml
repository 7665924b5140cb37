# 1,797 handwritten digits that ship with towers. Runs anywhere, in seconds.
model: {name: convnet, args: {dropout: 0.1}}
data: {name: digits}
devices: {count: 2, virtual: true}
optimizer:
  name: adam
  learning_rate: 5e-3
  schedule: {name: cosine, warmup_steps: 20}
train: {batch_size: 64, epochs: 20}
output_dir: runs/digits
