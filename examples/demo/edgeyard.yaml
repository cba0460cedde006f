model: net.py:Segmenter
weights: weights.safetensors
task: segmentation
classes: [obstacle, water, sky]
size: 192x256
data: synthetic
bundles:
  cpu-fp32: {target: openvino}
  cpu: {target: openvino, precision: int8}
  orin: {target: tensorrt, precision: int8, jetpack: "6.2"}
  camera: {target: oak}
