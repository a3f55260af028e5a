# What the tests look at a run with: TensorBoard's own reader, and a terminal emulator.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - tensorboard=2.20
  - pyte=0.8
