# Teaches slim's Inception V3 new classes, from folders of photos: photos/train/CLASS/*.jpg and photos/eval/CLASS/*.jpg.
#
#   towers train --config examples/fine_tune.yaml --set init.checkpoint=inception_v3.ckpt \
#       --set data.train=photos/train --set data.eval=photos/eval
model: {name: slim/inception_v3}
data:
  format: image_folder
  train: photos/train
  eval: photos/eval
  args: {crop: 0.5, flip: true}
init:
  checkpoint: inception_v3.ckpt
  exclude: [InceptionV3/Logits, InceptionV3/AuxLogits]
loss: {name: cross_entropy, args: {label_smoothing: 0.1, auxiliary_weight: 0.4}}
metrics: [accuracy, top_5_accuracy]
optimizer:
  name: rmsprop
  learning_rate: 1e-3
  schedule: {name: cosine, warmup_steps: 50}
train:
  batch_size: 32
  steps: 1000
  ema: 0.99
  trainable: [InceptionV3/Logits, InceptionV3/AuxLogits]
export: {input: image_bytes}
output_dir: runs/fine_tune
