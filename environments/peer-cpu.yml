# PyTorch and torchrun, for the tests and the benchmark to compare with. Same kernels as cpu.yml.
channels: [conda-forge, nodefaults]
dependencies:
  - pytorch=2.14.1=cpu_mkl*
  - python=3.13
  - numpy=2
  - pip
  - pip:
      - safetensors==0.8.0
      # The models of the examples. conda-forge has no torchvision for this PyTorch, and timm needs one.
      - transformers==5.27.1
      - timm==1.0.32
      - torchvision==0.29.2
      - peft==0.22.0
      # These write the tests' data files, and read them in the benchmark.
      - datasets==5.2.0
      - pyarrow==27.0.0
      - webdataset==1.0.2
      # For the benchmark of failures. torchft cannot be imported with a later OpenTelemetry.
      - torchft==0.2.0
      - opentelemetry-exporter-otlp-proto-http==1.39.0
      - opentelemetry-sdk==1.39.0
