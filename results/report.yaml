- text: |
    # Results

    No result on this page uses D4RL's own files or the published training length of 3M updates, and
    [several experiments have not been run](#not-run). Scores are D4RL-normalized where a task has reference scores. In the tables,
    `data` is the behavior policy and BC is behavior cloning.

    ## Findings

    - On [regenerated medium data](#regenerated-medium-data), SAC-RND outperforms the behavior policy and BC in all three environments.
      After 500,000 updates it is within 4 points of its published scores.
    - SAC-N and EDAC score about 2 points more than SAC-RND on halfcheetah, the only environment in which we ran them.
    - After 30,000 updates of small networks, [SAC-RND auto](#sac-rnd-auto) averages 76.8 on the three medium datasets, where the data has 48.
      All three are development tasks.
    - At that size it exceeds the behavior policy on 20 of [24 regenerated datasets](#24-regenerated-datasets). It is far below both the
      behavior policy and BC on three of the six locomotion datasets with expert data.
    - On 17 held-out systems, [off-policy evaluation](#off-policy-evaluation) calls 1% of the policies that are no better than the data
      `better`, and 67% of those that clearly are.
    - RND's bonus [detects out-of-distribution actions](#out-of-distribution-action-detection) about as well as an ensemble of ten critics.
    - With 10 of 13 priors, an actor [fails to minimize the bonus](#can-an-actor-minimise-the-bonus). In the two that we examined, the cause
      is the published method's stop-gradient on the prior. In short SAC-RND runs on three medium datasets,
      [removing it](#scores-without-the-stop-gradient) keeps concatenation's policy as close to the data as FiLM's. Those runs are too small to
      show whether it raises scores.
    - The evidence that [FiLM scores higher than concatenation](#film-against-concatenation-with-separately-tuned-betas) is weak. It rests
      on one hopper dataset, which was chosen after both schemes had failed on another. On five small datasets, FiLM is worse on one and
      not significantly different on four.
    - SAC-RND's return on the small `swimmer` dataset [has high variance](#every-seed-on-swimmer): one seed ended at 127 in one run and at
      37 in another.
    - [Online](#exploring-online), RND and DRND solve MountainCar (action repeat 2) on every seed, and SAC without a bonus on none. In the
      large maze, ICM has the highest success rate.
    - [A noisy TV](#noisy-tv) attracts RND, DRND and ICM. At the same beta, it does not attract Curiosity in Hindsight.
    - [With DQN](#discrete-actions-and-images), the RND bonus solves Deep Sea when it is added, and improves on a narrow dataset when it is
      subtracted. NoisyNet and ICM's learned features show no clear gain.

    ## The paper's claims

    These are the claims of the SAC-RND paper (Nikulin et al. 2023), in our words. Only the paper's opening was available to us, so the
    list also relies on its code and on summaries. The studies' hyperparameters are ours.

    | Claim | Verdict | Evidence |
    | --- | --- | --- |
    | RND detects out-of-distribution actions about as well as a Q-ensemble. | Reproduced | The [AUROC against uniform actions](#out-of-distribution-action-detection) is 0.96 with concatenation, 0.89 with FiLM and 0.93 for the ensemble. |
    | An actor can minimize the bonus with a FiLM prior, but not with concatenation. | Reproduced | It holds for `film_last` against `concat_first`, and [only while the prior is detached](#can-an-actor-minimise-the-bonus). |
    | A FiLM prior's gradients lead to the data from anywhere in the action space, and those of concatenation do not. | Reproduced | [63% of starting points reach the data](#gradient-field-of-the-bonus) with `film_last`, 95% with `film_full` and 25% with `concat_first`. |
    | SAC-RND scores higher with FiLM than with concatenation on locomotion. | Weak evidence | In narrow networks with [separately tuned betas](#film-against-concatenation-with-separately-tuned-betas), FiLM scores 85 and concatenation 17 on hopper-full-replay. That one dataset was chosen after both had failed on hopper-medium. At full size FiLM wins on hopper-medium, but [at FiLM's beta](#regenerated-medium-data). FiLM has no significant lead on any of five small datasets, and on `swimmer` [two of three concatenation priors](#scores-by-conditioning-scheme) match it. |
    | With a FiLM prior, a bilinear first layer is a better predictor than a concatenating, gated or FiLM one. | Not reproduced | On `swimmer`, [`concat_first` and `gated`](#scores-by-conditioning-scheme) have higher means. One small task with five seeds is weak evidence against the claim. |
    | SAC-RND matches the ensemble methods on D4RL locomotion. | Not tested | We compared them on [a regenerated version of one](#regenerated-medium-data) of the 18 datasets, in shorter runs. |
    | SAC-RND outperforms the other ensemble-free methods. | Not tested | We ran those only in [short runs](#baselines-in-short-runs), never together with the published SAC-RND. |
    | SAC-RND is competitive on AntMaze. | Not tested | We have not trained the paper's method on AntMaze. |

    ## Development and held-out tasks

    A development task is one whose results were known when a rule, a hyperparameter or the task itself was chosen. Its results are
    optimistically biased even on new seeds. [The manual](../docs/untuned.md#objective) describes version 2 of SAC-RND auto
    (`--beta auto`). Version 1 is the different method of release 0.2.0, which tables label `@v1`.

    | Method or comparison | Tasks | Role | What was chosen with knowledge of these tasks |
    | --- | --- | --- | --- |
    | Auto, version 2 | The three medium datasets, walker2d-expert, pen-expert, `tank`, `reach-mixed`, `swimmer`, halfcheetah-random, maze2d-large | Development | The losses and all constants. The reported seeds are new. |
    | Auto, version 2 | hopper-medium-expert | Development | A prototype's scores were known. |
    | Auto, version 2 | `balance`, `car`, `pendulum`, `reach`, `swing` | Held out | Nothing, although the scores of version 1 and one seed of an earlier design were known. |
    | Auto, version 2 | All other datasets | Held out | Nothing, although the scores of version 1 were known. |
    | `antiexplore select` | The 17 development systems of [its study](#off-policy-evaluation), hopper-medium among them | Development | The estimator and all its constants. Eight of them were held out at first, and showed that its margins were too wide. |
    | `antiexplore select` | The other 17 systems, walker2d-medium among them | Held out | Nothing. |
    | Online fine-tuning | `swimmer`, hopper-medium | Development | The lower actor learning rate, on `swimmer`. The frozen predictor was chosen on hopper-medium, but suggested by older `swimmer` runs. The reported seeds are new. |
    | Presets of the built-in datasets | `pendulum`, `swimmer` | Development | The hyperparameters, on other seeds. SAC-RND's RND learning rate on `swimmer` was revised after the reported seeds had scored poorly. |
    | Published presets | The three regenerated medium datasets | Tuned by the methods' authors | Nothing by us. The authors tuned them on D4RL's versions of these datasets. |
    | FiLM against concatenation | hopper-full-replay | Chosen after a negative result | The dataset itself, after both schemes had failed on hopper-medium. Each beta was selected on other seeds. |
    | SAC-RND without the stop-gradient | hopper-medium | Development | The RND pretraining, by the bonus's values on another seed. The beta grids, from earlier runs on it. The reported seeds are new. |
    | Online exploration | MountainCar, the large maze | Development | The action repeat and the maze's goal, so that SAC without a bonus mostly fails. The maze's betas, on other seeds and for a different goal. |
    | DQN's presets | Deep Sea, the chain, `cartpole` | Held-out seeds | The hyperparameters were chosen on other seeds: for Deep Sea on smaller grids, and offline on an Acrobot dataset. |
    | ICM's features | The pixel maze | Development | The maze's design, which was revised three times. |

    `make results` rebuilds the tables and figures below from [stored runs](#provenance). Bands are 95% bootstrap intervals over seeds,
    unless a figure says otherwise.

    ## Regenerated medium data

    Each dataset holds 1M transitions of the behavior policy that is stored in D4RL's medium-v2 file, collected in
    [our simulator](../docs/simulators.md). It is not D4RL's data, and the runs are shorter than the published 3M updates. The
    hyperparameters are the published ones, so the concatenation run on hopper uses a beta that was tuned for the FiLM prior. Four
    populations shared one H100, so the runs' `seconds` do not measure [speed](../docs/speed.md).
- table: {sweep: regenerated, columns: dataset}
- text: |
    For comparison, these are the published scores on the original D4RL datasets after full-length training.
    [Several come from secondary sources](../docs/tables.md#quoting-scores).
- published: [halfcheetah-medium-v2, hopper-medium-v2, walker2d-medium-v2]
- table: {sweep: regenerated, improvement: sac_rnd}
- plot:
    name: regenerated_curves
    kind: curves
    sweep: regenerated
    legend:
      SAC-RND: SAC-RND, FiLM prior
      SAC-RND predictor=concat_first prior=concat_first: SAC-RND, concat at FiLM's beta
- plot: {name: regenerated_profile, kind: profile, sweep: regenerated}

- text: |
    ### The same hopper policies in Gymnasium's Hopper-v4

    These results are from `antiexplore evaluate RUNS --env Hopper-v4 --json`.
- evaluations: stock_hopper.jsonl

- text: |
    ### Baselines in short runs

    These runs use the published hyperparameters on two CPU cores. The dataset was collected separately on another machine, so its
    transitions differ from those above.
- table: {runs: baselines, sweep: baselines, columns: dataset}
- plot: {name: baselines_curves, kind: curves, runs: baselines, sweep: baselines}

- text: |
    ## SAC-RND auto

    These runs use [version 2 of SAC-RND auto](../docs/untuned.md#sac-rnd-auto) with one configuration, at width 64 and batch size 128. The
    seeds are new. Each medium dataset has 200,000 regenerated transitions, and all three are
    [development tasks](#development-and-held-out-tasks). In a population of five, a run's share of one 2.0 GHz Xeon core was 58 to 69 s,
    including compilation.
- table: {runs: cpu_table, sweep: auto_medium}
- text: |
    ### 24 regenerated datasets

    Each dataset has 200,000 [regenerated](../docs/collecting.md#regenerating-d4rl) transitions, except medium-expert (400,000) and
    medium-replay (170,000 for halfcheetah, 110,000 for hopper and 140,000 for walker2d). Both methods make 30,000 updates at width 64 and
    batch size 128. **This shows what one CPU core reaches in about a minute, and cannot confirm a published score.**

    SAC-RND auto has a higher mean than the behavior policy on 20 datasets, among them all six replay datasets. **It fails on
    halfcheetah-expert and halfcheetah-medium-expert, and on two of three seeds of hopper-expert,** where BC is far better. In the
    halfcheetah-expert episodes that we inspected, the robot flips over while it accelerates. The data contains almost no such failure, so the
    critics do not see the risk. On expert data, also train `bc`, as `antiexplore fit` does.

    Neither method reaches the goal of antmaze-medium-play. In the mazes, `data` is over the planner's episodes, whose starts and lengths
    differ from those of evaluation.
- table: {runs: cpu_table, sweep: cpu_table, methods: [bc, sac_rnd_auto as SAC-RND auto]}
- text: |
    ### A larger step, at the default length

    These runs have `--step_size 9 --novelty_limit 7`, which is above the defaults, and the default number of updates. Hopper's seeds score
    68 to 100. On [the built-in datasets](../datasets/builtin.md), every seed matches or exceeds the behavior policy.
- table: {runs: auto_larger_step}

- text: |
    ## Off-policy evaluation

    `antiexplore study ope` measures [the estimator of `select`](../docs/ope.md) on systems whose policies have known returns. Each simulated plant
    has twelve affine controllers, and four policies that TD3+BC or DQN-RND trained on its dataset. Their true returns are means of 2,000
    episodes. Hopper and walker2d have 200,000 [regenerated](../docs/collecting.md#regenerating-d4rl) transitions and 16 checkpoints of ReBRAC,
    with 30 episodes each. The study downloads D4RL's two files for their behavior policies.

    The plant with dead time and no lag columns fails the Markov check by design. Its verdicts are all `unclear`, and its ranking is wrong.
- study: ope

- text: |
    ## Presets on the built-in datasets

    These runs were trained on a CPU, with [presets tuned on these datasets](#development-and-held-out-tasks). The maximum return on
    `pendulum` is 1000.
- table: {sweep: built_in, columns: dataset}
- plot: {name: built_in_curves, kind: curves, sweep: built_in}
- text: |
    ### Every seed on swimmer

    The means above hide how much a policy's return varies between consecutive evaluations. These are the same runs.
- seeds: {sweep: built_in, dataset: swimmer}
- text: |
    The next table is an independent SAC-RND run with the same data and hyperparameters, and ten seeds.
- seeds: {runs: swimmer_again}
- text: |
    Seed 13 ends at 127 in the first table and at 37 in the second. The two runs log identical values at update 1,000 and differ afterwards.
    Compiled code takes over at that update, and it was compiled for populations of five and of ten runs, at different commits. The likely
    cause is therefore a floating-point rounding difference that training amplifies.

    Neither final value characterizes the seed: its first run was at 35 halfway, and its second was at 133 in the penultimate evaluation. The
    mean of the ten seeds is 124.9. On this dataset, expect SAC-RND to end slightly below the behavior policy's 139.9, and occasionally far below.

- text: |
    ## The paper's experiments

    [Studies](../docs/studies.md) lists the commands.

    ### Out-of-distribution action detection
- study: discrimination
- text: |
    ### Can an actor minimise the bonus?

    An actor that is trained without a critic should be able to reduce the bonus to that of the dataset's actions. With 10 of the 13 priors,
    its final bonus is instead higher than that of uniform random actions.
- study: minimisation
- text: |
    The cause is SAC-RND's stop-gradient on the prior. The bonus is ‖predictor − prior‖², and both networks depend on the action, but the
    actor's gradient flows only through the predictor. The resulting direction is not the gradient of the bonus, and can increase it.

    In the next table, a second actor has the same initial weights and the same bonus, but its gradient flows through both networks. It
    reaches a lower bonus than the dataset's actions with all three priors, and most of FiLM's advantage disappears. `--detach_prior false`
    [trains SAC-RND in this way](#scores-without-the-stop-gradient). The default is the published method, for which the published betas were tuned.
- study: {name: minimisation, record: detachment}
- text: |
    The official implementation behaves in the same way. We ran the update functions of `bc_rnd.py` from tinkoff-ai/sac-rnd (commit fc99672,
    JAX 0.10.2) with the data, network sizes, learning rates and training lengths of the table above. These are its bonuses over the last 20
    batches, for two seeds. `make results` does not regenerate this table, because that code is not part of this project.

    | prior | policy bonus | dataset bonus | uniform-action bonus |
    | --- | --- | --- | --- |
    | concat_first | 0.282, 0.252 | 0.099, 0.071 | 0.298, 0.201 |
    | film_last | 0.070, 0.075 | 0.044, 0.048 | 0.095, 0.104 |
    | bilinear_first | 1.805, 1.221 | 0.224, 0.221 | 0.693, 0.653 |

    That script's default is 500,000 pretraining updates, which we did not test. All of the authors' SAC-RND configs use 1,000, as we do.
- text: "### Gradient field of the bonus"
- study: gradients
- text: |
    ### Scores by conditioning scheme

    Each row changes either the prior or the predictor, and keeps the paper's choice for the other. These small tasks discriminate poorly
    between the schemes, and most schemes solve `pendulum`. On `swimmer`, two concatenation priors match FiLM. In 13 of the 25 rows, the best of
    the betas 5, 15 and 45 lies on the boundary of that grid.
- table: {sweep: built_in_conditioning, columns: dataset, pick: beta}
- plot: {name: conditioning_scores, kind: scores, sweep: built_in_conditioning, pick: beta}
- text: |
    The next table extends the grid for those 13 schemes, from the boundary value to two steps beyond it, with version 0.2.0. All eight
    predictors reach approximately the behavior policy's return, so `swimmer` cannot rank them. None of the five priors clearly improves.
- table: {runs: wider_betas, sweep: wider_betas, columns: beta}
- text: The figure shows the paper's prior and its concatenation baseline over the original grid.
- plot: {name: swimmer_beta, kind: beta, sweep: built_in_beta}
- text: |
    ### Expected performance under a tuning budget

    This is the expected best return of a random search over the four betas and two priors in the figure above.
- table: {sweep: built_in_beta, tuning: true}
- plot: {name: swimmer_tuning, kind: tuning, sweep: built_in_beta}
- text: |
    ### FiLM against concatenation with separately tuned betas

    This compares the paper's conditioning, a FiLM prior with a bilinear predictor, with its baseline, which uses concatenation in both
    networks. All networks have a quarter of the paper's width. Each scheme's beta is selected on two seeds, from 0.03 to 30 (0.3 to 30 on
    hopper), and five held-out seeds are reported. SAC-N has two critics here, so it is the same SAC without a bonus. The hopper data comes
    from a separate [online SAC run](../sweeps/small_table.yaml).

    FiLM scores much higher on hopper-full-replay, the only dataset here on which the bonus clearly helps. **This is weak evidence, because
    that dataset was chosen after both schemes had failed on hopper-medium.** Concatenation also has high variance there: its selected beta
    scored 85 on the two tuning seeds, and the second-best beta, 3, scored 46. On `car`, FiLM fails at every beta, while concatenation and SAC
    without a bonus mostly succeed. On `reach` and `tank`, both schemes select the smallest beta, and SAC without a bonus does equally well.
- table: {runs: own_betas, sweep: own_betas, pick: beta, held_out: [2, 3, 4, 5, 6]}
- text: |
    On 200,000 regenerated transitions of hopper-medium, **both schemes stay far below the behavior policy at every beta** at this network size.
    Each scheme's best mean is driven by one of its three seeds.

    The failure modes differ. With FiLM, the actor reaches a lower bonus than the dataset's actions, but far from those actions. With
    concatenation, its bonus stays near that of uniform actions, and its actions are even farther from the dataset's.
- table: {runs: concat_against_film, sweep: concat_against_film, columns: beta}
- plot: {name: concat_against_film, kind: beta, runs: concat_against_film}
- text: |
    ### Scores without the stop-gradient

    Does the full gradient (`--detach_prior false`) raise scores, or remove FiLM's lead? **At the size that we could afford, the scores answer
    neither question.** The runs have a quarter of the paper's width, batch size 128 and 8,000 updates, on 200,000 regenerated transitions. The
    predictor is pretrained for 5,000 updates at a learning rate of 0.001, because a narrow one barely separates actions after the published 1,000.
    Each variant's beta is selected from three values on one seed, and three other seeds are reported.

    [The sweep](../sweeps/detached_prior.yaml) named its seeds, its grids and the three medium datasets before the first run. We chose them
    because SAC-RND succeeds on all three at full size, although narrow networks had failed on hopper.

    Every mean is far below the behavior policy's score. The full gradient has the higher mean in four of the six pairs. With it, concatenation
    leads on halfcheetah, FiLM leads on walker2d, and they tie on hopper. Nine of the twelve selected betas are on the boundary of their grid.
- table:
    runs: detached_prior
    pick: beta
    held_out: [21, 22, 23]
    columns: dataset
    methods: &detachment_variants
      - prior=film_last detach_prior=true as FiLM, detached
      - prior=film_last detach_prior=false as FiLM, full gradient
      - prior=concat_first detach_prior=true as Concat, detached
      - prior=concat_first detach_prior=false as Concat, full gradient
- text: |
    The policies' distance to the data does differ, on every seed and dataset. With concatenation, the final mean squared error to the dataset's
    actions is between 0.51 and 1.26 with the prior detached, and between 0.16 and 0.21 with the full gradient. With FiLM it is between 0.14 and
    0.24 in both cases. The selected betas do not explain this: on halfcheetah, both variants of concatenation have the same one.
- plot:
    name: detached_prior
    runs: detached_prior
    metric: action_mse
    pick: beta
    held_out: [21, 22, 23]
    methods: *detachment_variants

- text: |
    ## Exploring online

    These runs use [the online tasks and presets](../docs/online.md#tasks), on a CPU. The tasks were
    [designed so that SAC without a bonus mostly fails](#development-and-held-out-tasks). SAC-Noisy with `exploration=entropy` is standard SAC,
    and SAC-ICM uses inverse-dynamics features unless its label names others. The betas on MountainCar, and the hyperparameters of NoisyNet
    and the ensembles, are untuned.
- table: {sweep: exploration, columns: dataset, intervals: true}
- table: {sweep: exploration, columns: dataset, intervals: true, measure: success}
- table: {sweep: exploration, columns: dataset, intervals: true, measure: coverage}
- table: {sweep: exploration, columns: dataset, intervals: true, measure: first_reward}
- plot: {name: exploration_success, kind: scores, sweep: exploration, measure: success}
- plot: {name: exploration_coverage, kind: scores, sweep: exploration, measure: coverage}
- text: |
    The maps show state visitation during training. For MountainCar, the horizontal axis is position and the vertical axis is velocity, so
    the goal is at the right edge. In the maze, walls are brown and the start is at the lower left.
- plot: {name: mountain_car_maps, kind: coverage, sweep: exploration, dataset: "MountainCarContinuous-v0, repeat 2"}
- plot: {name: maze_maps, kind: coverage, sweep: exploration, dataset: "PointMaze_Large-v0, repeat 8"}
- text: |
    ### Sensitivity to the action repeat

    `beta=0` is SAC without a bonus. With an action repeat of 4, it also solves MountainCar on 7 of 10 seeds.
- table: {runs: action_repeat, sweep: action_repeat, columns: beta}
- text: |
    ### Noisy TV

    This maze has no reward. A TV near the start emits random observations while the agent switches it on. A bonus that confuses stochasticity
    with novelty spends more steps at the noisy TV than at the silent one, and covers less of the maze.
- table: {sweep: tv, columns: dataset, intervals: true, measure: tv_share}
- table: {sweep: tv, columns: dataset, intervals: true, measure: coverage}
- plot: {name: tv_share, kind: scores, sweep: tv, measure: tv_share}
- study: surprise
- text: |
    ### Sticky actions

    With probability 0.25, the previous action replaces the agent's action. Unlike the TV, the agent cannot avoid this stochasticity.
- table: {sweep: sticky, columns: dataset, intervals: true}
- plot: {name: sticky_success, kind: scores, sweep: sticky, measure: success}
- text: |
    ### Offline, then online

    SAC-RND is trained offline on `swimmer` with the preset's fixed beta, and then fine-tuned online with `--load_model`. With the default,
    `--freeze_predictor`, the mean return does not decrease, but **these runs show no improvement either**: one seed rises from 25 to 133, two
    stay within 4, and two fall by 24 and 50. The default was chosen among five variants on two hopper-medium runs, where each variant without
    the TD target's penalty lost more than half of its mean return.
- table: {runs: continued_frozen, intervals: true}
- text: |
    With `--freeze_predictor false`, as in the following runs of version 0.2.0, **the mean return decreases**. The predictor's changing error
    enters the TD target, and the critics' loss grows from 18 to 86. These runs are longer than those above, and have other seeds. The return
    decreases much more if the penalty becomes a bonus (`bonus_sign=1`).
- table: {runs: continued, intervals: true}
- text: |
    A lower actor learning rate does not prevent the decrease. With version 1 of `--beta auto`, which has that rate by default, every seed
    ends above its offline return.
- table: {runs: continued_slowly, intervals: true}
- text: "### Novelty on MNIST"
- study: mnist

- text: |
    ## Discrete actions and images

    These runs use [the discrete tasks and presets](../docs/discrete.md), on a CPU.

    ### Deep Sea and the chain

    The RND bonus solves both tasks on every seed. An exact count-based bonus also finds Deep Sea's goal on every seed, but half of its final
    policies do not reach the goal, probably because that bonus decays slowly. NoisyNet solves neither task reliably, and three successful
    seeds against one is not a clear improvement over ε-greedy.
- table: {runs: discrete, sweep: deep_sea, measure: success, intervals: true}
- table: {runs: discrete, sweep: chain, measure: success, intervals: true}
- text: |
    ### NoisyNet on MinAtar

    In these very short runs, NoisyNet performs on par with ε-greedy.
- table: {runs: discrete, sweep: minatar}
- text: |
    ### CartPole, online and offline

    Online, DQN ends with a return above 400 on three of five seeds. Offline, on the dataset `cartpole`, the RND penalty more than doubles the
    behavior policy's return, and the Q-values of DQN without a penalty diverge.
- table: {runs: discrete, sweep: cartpole}
- text: "### RND's bonus against visit counts"
- study: counts
- text: |
    ### Feature spaces for curiosity

    ICM uses inverse-dynamics features unless its label names others, and `beta=0` is DQN without a bonus. **ICM's claim for learned features is
    not reproduced here.** Prediction error in pixel space gives the highest coverage, with and without distractors, and no feature space is
    clearly better than no bonus. The distractors are the same throughout the maze, so they may only add noise to the bonus. The runs also have
    only 2,000 updates in which to learn features.
- table: {runs: discrete, sweep: distractors, measure: coverage, intervals: true}
- plot: {name: distractors_maps, kind: coverage, runs: discrete, sweep: distractors}

- text: |
    ## Does bfloat16 bias the values?

    This study ran on an H100. [Speed](../docs/speed.md#precision) describes the consequences for the presets.
- study: precision

- text: |
    ## Not run

    For version 2 of SAC-RND auto, these have not been run:

    - The default step size at the default length (`auto_defaults` and `auto_built_in`).
    - Its ablation, and `--n_step` for the paper's SAC-RND (`auto_ablation`).
    - Its score against wall-clock time, beside the baselines (`auto_wall_clock`), and its returns after online fine-tuning.

    These experiments need a GPU, and have not been run on version 0.2.0 or later:

    - The GPU tests and the GPU timings.
    - `--beta auto`, TD3+BC, IQL and ReBRAC on the three medium datasets at full size.
    - Atari, MinAtar and MiniGrid at their standard training lengths.
    - FiLM against concatenation on hopper-medium at full size, with separately tuned betas.
    - `--detach_prior false` at a size at which SAC-RND reaches the behavior policy's score on locomotion.
    - SAC-N and EDAC on hopper and walker2d. Short runs would be uninformative: on halfcheetah, both score near zero for 100,000 updates.
    - Any method at full size on the random, expert, replay and mixed datasets, maze2d, AntMaze or pen-expert.
    - Any method at any size on the four AntMaze datasets other than umaze and medium-play.
    - [The large sweeps](../docs/sweeps.md#built-in-sweeps) on the original files of D4RL, Minari and OGBench. After running one,
      `antiexplore table runs --sweep locomotion --published` shows [the published scores](published_scores.csv) beside yours.

    ## Provenance

    These results were measured with the versions below, and have not been measured again with the current code.
    [The changelog](../CHANGELOG.md) lists the changes since. `runs.zip` holds the runs on the regenerated medium data, on the built-in datasets
    and of the online sweeps. The Hopper-v4 evaluations use the policies of those runs. The precision study does not record its version, but its
    commit predates 0.2.0. `small_locomotion.zip` is the example data of [the manual](../docs/tables.md#results-in-python).
- origins: ["*.zip", "studies/*.json"]
