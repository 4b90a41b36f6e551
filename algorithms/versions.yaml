# Increment an algorithm's `version` with any edit to its file that changes a training result.
# `source_hash` is written by `python tests/released/golden.py`. A file that does not match it counts as
# the user's own code, so that an edit never reuses the runs of the shipped version.
a2c:
  version: 1
  source_hash: "d6bb8a4277ae60dd"
bc:
  version: 1
  source_hash: "8f46e9be5773e687"
cql:
  version: 1
  source_hash: "60ee321a8b5a18df"
dqn:
  version: 1
  source_hash: "3967a01663b40e31"
dqn_hindsight:
  version: 1
  source_hash: "0c0528f22c9f10f2"
dqn_icm:
  version: 1
  source_hash: "159e3b66ca22f68a"
dqn_rnd:
  version: 1
  source_hash: "aab7c2fd3306199b"
edac:
  version: 1
  source_hash: "6f8ba7e55009f5d8"
fql:
  version: 1
  source_hash: "442c24b01ad5a06d"
iql:
  version: 1
  source_hash: "9f6e700f2c2f7241"
msg:
  version: 1
  source_hash: "0089604c9d3b666f"
ppo:
  version: 1
  source_hash: "e855400a85378885"
ppo_hindsight:
  version: 1
  source_hash: "460a2071ef8c2d75"
ppo_icm:
  version: 1
  source_hash: "aa2cef350e5fc8b0"
ppo_rnd:
  version: 1
  source_hash: "f263adb3dfcac03f"
rebrac:
  version: 1
  source_hash: "7ab27512f12c2c55"
rorl:
  version: 1
  source_hash: "d9b43a4937cfda9c"
sac_drnd:
  version: 1
  source_hash: "6c5d7d5cd73f319c"
sac_hindsight:
  version: 1
  source_hash: "dd13e1ac0b755fca"
sac_icm:
  version: 1
  source_hash: "88f5dc7eb972db47"
sac_n:
  version: 1
  source_hash: "829082dbe10aa839"
sac_noisy:
  version: 1
  source_hash: "95896642afd59dc2"
sac_rnd:
  version: 1
  source_hash: "49bb6a7a15976abf"
sac_rnd_auto:
  version: 2
  source_hash: "ac50cbd8424dd277"
td3_bc:
  version: 1
  source_hash: "ff363df18a03a9b3"
