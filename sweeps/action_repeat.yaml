# The effect of the action repeat on MountainCar, with and without the bonus.
algorithm: sac_rnd
mode: online
env: MountainCarContinuous-v0
seed: [10, 11, 12, 13, 14, 15, 16, 17, 18, 19]
action_repeat: [2, 4]
beta: [0, 1]
eval_every: 4_000
