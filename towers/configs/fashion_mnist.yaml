# Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research), where Debian's dataset-fashion-mnist puts it.
# For a copy elsewhere: --set data.train=PATH --set data.eval=PATH
model:
  name: convnet
  args: {filters: [16, 32, 64], convs_per_stage: 2, hidden: [256], batch_norm: true, dropout: 0.2}
data:
  format: idx
  train: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
  eval: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
  args: {flip: true, shift: 1}
devices: {count: 2, virtual: true}
loss: {name: cross_entropy, args: {label_smoothing: 0.05}}
optimizer:
  name: adamw
  learning_rate: 3e-3
  args: {weight_decay: 0.05}
  schedule: {name: cosine, warmup_steps: 300}
train: {batch_size: 128, epochs: 15, eval_every: 2000}
output_dir: runs/fashion_mnist
