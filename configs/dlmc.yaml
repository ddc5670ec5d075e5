# yaml-language-server: $schema=schema.json
# Every mask of the Deep Learning Matrix Collection, unpacked in ./dlmc or named with --mask FOLDER.
mask: dlmc/
d: 64
