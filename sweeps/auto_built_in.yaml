# SAC-RND auto with its default size and length, on the built-in datasets with continuous actions.
algorithm: sac_rnd_auto
dataset: [tank, reach-mixed, swimmer, balance, pendulum, car, swing, reach]
seed: [300, 301, 302, 303, 304]
eval_every: 150_000
eval_episodes: 20
