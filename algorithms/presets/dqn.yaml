# The online hyperparameters are in tasks.yaml.
tasks: {}
