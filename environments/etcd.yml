# The server that the tests of --rdzv-backend etcd run. Debian's package would start a service.
channels: [conda-forge, nodefaults]
dependencies:
  - etcd=3.4
