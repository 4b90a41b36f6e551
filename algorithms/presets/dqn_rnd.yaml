# Defaults for a dataset without a preset. A penalty large enough for action selection would dominate the TD target.
untuned:
  offline: {actor_beta: 30, critic_beta: 0.1, learning_rate: 0.0005}

tasks:
  antiexplore/DeepSea_*-v0: {beta: 0.3}
  antiexplore/Chain_*-v0: {beta: 0.3}
