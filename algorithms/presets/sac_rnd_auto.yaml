# SAC-RND auto has one configuration for all datasets, in its own file.
untuned:
  # For online fine-tuning: the critics need time to evaluate the actor's new actions.
  continued: {actor_learning_rate: 0.0001}
