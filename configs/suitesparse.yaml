# yaml-language-server: $schema=schema.json
# Matrices of the SuiteSparse collection, each downloaded once. Copy this file to list your own.
mask:
  - suitesparse:HB/bcsstk33
  - suitesparse:HB/1138_bus
  - suitesparse:DRIVCAV/cavity14
  - suitesparse:Grund/bayer10
  - suitesparse:SNAP/ca-AstroPh
  - suitesparse:SNAP/p2p-Gnutella31
  - suitesparse:Gleich/usroads
d: 64
