model:
  name: convnet
  factory:
  args:
    filters:
    - 2
    hidden:
    - 4
    batch_norm: true
    dropout: 0.2
    weight_decay: 0.01
data:
  name: digits
  format:
  factory:
  train:
  eval:
  args: {}
  image_size:
  preprocess: ../augment.py:noisy
  batched: false
loss:
  name: cross_entropy
  factory:
  args: {}
metrics:
init:
  checkpoint:
  exclude: []
devices:
  kind: auto
  count: 2
  ids:
  virtual: false
  memory_limit_mb:
  memory_growth: true
step:
  variable_mode: auto
  variable_device: /cpu:0
  xla: false
  batch_norm: local
  micro_batches: 1
  global_clip_norm:
optimizer:
  name: adam
  learning_rate: 0.01
  args: {}
  schedule:
    name: cosine
    warmup_steps: 0
    args: {}
train:
  batch_size: 15
  epochs:
  steps: 12
  seed: 0
  precision: float32
  ema: 0.9
  trainable: []
  checkpoint_every: 6
  keep_checkpoints: 3
  eval_every:
  log_every: 2
  timeout_s: 300.0
cluster: auto
export:
  input: tensor
output_dir: run
