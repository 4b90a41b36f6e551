# scripts/get_config.py of YangRui2015/RORL, which has hyperparameters only for these datasets.
shared:
  built_in: &built_in
    steps: 12_000
    eval_every: 2_000
    hidden_dim: 64
    batch_size: 128
    actor_learning_rate: 0.001
    critic_learning_rate: 0.001
    alpha_learning_rate: 0.001

datasets:
  pendulum: *built_in
  swimmer: *built_in

  halfcheetah-expert-v2:
    num_perturbations: 10
    ood_eps: 0
    ood_weight: 0
    ood_lambda: 0
    ood_lambda_min: 0
    ood_lambda_decay: 0
  halfcheetah-medium-expert-v2:
    num_perturbations: 10
    policy_eps: 0.001
    q_eps: 0.001
    ood_eps: 0
    ood_weight: 0
    ood_lambda: 0
    ood_lambda_min: 0
    ood_lambda_decay: 0
  halfcheetah-medium-replay-v2:
    num_perturbations: 10
    policy_eps: 0.001
    q_eps: 0.001
    ood_eps: 0
    ood_weight: 0
    ood_lambda: 0
    ood_lambda_min: 0
    ood_lambda_decay: 0
  halfcheetah-medium-v2:
    num_perturbations: 10
    policy_eps: 0.001
    q_eps: 0.001
    ood_eps: 0
    ood_weight: 0
    ood_lambda: 0
    ood_lambda_min: 0
    ood_lambda_decay: 0
  halfcheetah-random-v2:
    policy_eps: 0.001
    q_eps: 0.001
    ood_eps: 0
    ood_weight: 0
    ood_lambda: 0
    ood_lambda_min: 0
    ood_lambda_decay: 0
  hopper-expert-v2: {ood_lambda: 4, ood_lambda_min: 1}
  hopper-medium-expert-v2: {ood_lambda: 3, ood_lambda_min: 1}
  hopper-medium-replay-v2: {ood_lambda: 0.1, ood_lambda_min: 0}
  hopper-medium-v2: {ood_lambda: 2}
  hopper-random-v2: {ood_lambda_min: 0.5}
  walker2d-expert-v2: {policy_weight: 1, ood_lambda_min: 0.5}
  walker2d-medium-expert-v2:
    policy_eps: 0.01
    policy_weight: 1
    q_eps: 0.01
    ood_weight: 0.1
    ood_lambda: 0.1
    ood_lambda_decay: 0
  walker2d-medium-replay-v2:
    policy_eps: 0.01
    policy_weight: 1
    q_eps: 0.01
    ood_weight: 0.1
    ood_lambda: 0.1
    ood_lambda_decay: 0
  walker2d-medium-v2:
    policy_eps: 0.01
    policy_weight: 1
    q_eps: 0.01
    ood_weight: 0.1
    ood_lambda_decay: 0.0000005
  walker2d-random-v2: {policy_weight: 1, ood_lambda: 5, ood_lambda_min: 0.5, ood_lambda_decay: 0.00001}
