"""Runs a task's code on rows, and gives that code the models that it calls.

    the driver:  Buffer -> Rollouts --row--> RolloutWorker (a Ray actor) -> task.rollout(row, ctx)
                              |                                                     |
                          ModelPools --starts--> pools of replicas <--calls-- EpisodeContext

The driver is the process that commands the run. An episode is all that one row produces. A pool is the replicas that
serve one model, or the sandbox.
"""
